"""Parses the sources of `predict --live`, and names them without their credentials."""

import re
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast
from urllib.parse import urlsplit

from fastvar.utils.errors import UserError

STANDARD_INPUT = "-"
_SCHEMES = ("rtsp", "udp", "http", "https")
_URL_PATTERN = re.compile(r"([a-z][a-z0-9+.,:-]*)://", re.IGNORECASE)
# Cameras also take passwords and tokens as parameters. One or two digits are a channel, which tells sources apart.
_PARAMETER_VALUE_PATTERN = re.compile(r"=(?!\d{1,2}(?:[&;]|$))[^&]+")

SourceKind = Literal["stdin", "file", "device", "rtsp", "udp", "http", "https"]


@dataclass(frozen=True)
class Address:
    """A source. `location` is its URL or path and may hold credentials, so only `name` is printed."""

    kind: SourceKind
    name: str
    location: str = field(repr=False)

    @property
    def is_local_data(self) -> bool:
        """Whether this is a file or a pipe, which is read once and at the speed of the model."""
        return self.kind in ("stdin", "file")


def is_url(text: str) -> bool:
    """Return whether `text` begins with a scheme, such as rtsp://."""
    return bool(_URL_PATTERN.match(text))


def redact_url(url: str) -> str:
    """Return `url` without its user, its password and the values of its parameters."""
    scheme, separator, rest = url.partition("://") if is_url(url) else ("", "", url)
    before, _, after = rest.rpartition("@")
    if "=" in before and "/" in before:  # the @ may belong to a parameter's value
        return f"{scheme}{separator}***"
    return scheme + separator + _PARAMETER_VALUE_PATTERN.sub("=***", after)


def parse_addresses(arguments: Iterable[str]) -> list[Address]:
    """Return an address with a distinct name for each distinct one of `arguments`. Raises UserError."""
    addresses, counts = [], Counter[str]()
    for address in map(_parse_address, dict.fromkeys(arguments)):
        counts[address.name] += 1
        count = counts[address.name]
        addresses.append(replace(address, name=f"{address.name} ({count})") if count > 1 else address)
    return addresses


def _parse_address(text: str) -> Address:
    if text == STANDARD_INPUT:
        return Address("stdin", text, text)
    if is_url(text):
        return _parse_url(text)
    path = Path(text).expanduser()
    if not path.exists() or path.is_dir():
        raise UserError(
            f"{redact_url(text)} is not a live source; give -, a device such as /dev/video0, a video file, "
            "or an rtsp://, udp://, http:// or https:// address"
        )
    is_device = stat.S_ISCHR(path.stat().st_mode)
    return Address("device" if is_device else "file", text, str(path))


def _parse_url(url: str) -> Address:
    name, scheme = redact_url(url), url.partition("://")[0].lower()
    if scheme not in _SCHEMES:
        raise UserError(f"{name}: the protocol must be one of {', '.join(_SCHEMES)}")
    try:
        parts = urlsplit(url)
        # With a raw / ? or # in the password, the user name would be taken for the host.
        is_ambiguous = "@" in parts.path + parts.query + parts.fragment
        has_endpoint = parts.port is not None if scheme == "udp" else parts.port != 0 and bool(parts.hostname)
    except ValueError:
        is_ambiguous = has_endpoint = False
    if is_ambiguous or not has_endpoint or re.search(r"[\x00-\x20\x7f]", url):
        endpoint = "HOST:PORT" if scheme == "udp" else "[USER:PASSWORD@]HOST[:PORT]/PATH"
        raise UserError(
            f"{name}: expected {scheme}://{endpoint}. Percent-encode spaces, any of / ? # [ ] in a password, "
            "and @ after the host (%20, %2F, %3F, %23, %5B, %5D, %40)"
        )
    return Address(cast(SourceKind, scheme), name, scheme + url[len(scheme) :])

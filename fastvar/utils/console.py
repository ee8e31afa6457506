"""Notices for the user. They go to standard error, which leaves standard output to results."""

import re
import sys
from functools import cache

# Control characters, line separators, bidirectional overrides, and the surrogates that stand for non-UTF-8 bytes.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: str) -> str:
    """Return a file or class name `text` with backslash escapes for the characters that are unsafe to print."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_notice(message: str) -> None:
    """Print `message` to standard error, with every unsafe character but the line feed escaped."""
    print("\n".join(map(escape_text, message.split("\n"))), file=sys.stderr, flush=True)


@cache
def print_notice_once(message: str) -> None:
    """Print `message` to standard error, unless this function has printed it before."""
    print_notice(message)

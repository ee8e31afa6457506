from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvar import UserError
from fastvar.live.address import parse_addresses


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@127.0.0.1:554/main", "rtsp://127.0.0.1:554/main"),
        ("RTSP://admin:se@cret@127.0.0.1/main", "RTSP://127.0.0.1/main"),
        ("http://127.0.0.1/v?channel=2&token=secret", "http://127.0.0.1/v?channel=2&token=***"),
        ("rtsp://127.0.0.1/user=admin&password=secret.sdp", "rtsp://127.0.0.1/user=***&password=***"),
        ("udp://@:5000", "udp://:5000"),
    ],
)
def test_name_has_no_credentials(url, expected):
    (address,) = parse_addresses([url])
    assert address.name == expected and "cret" not in repr(address)


@given(st.text("@:/?#=&;%[] a1", max_size=4), st.sampled_from(["://u:{}@127.0.0.1/a", "://127.0.0.1/a?key={}"]))
def test_unescaped_password_is_never_printed_or_taken_for_a_host(separator, template):
    password = f"HEAD{separator.replace('&', '') if 'key' in template else separator}TAIL"
    for scheme in ("rtsp", "ftp", ""):
        try:
            (address,) = parse_addresses([scheme + template.format(password)])
            text = address.name
            assert text.startswith("rtsp://127.0.0.1/a")
        except UserError as error:
            text = str(error)
        assert "HEAD" not in text and "TAIL" not in text
    assert parse_addresses(["rtsp" + template.format(quote(password, ""))])[0].kind == "rtsp"


def test_sources_that_differ_only_in_credentials_get_distinct_names():
    urls = [f"http://127.0.0.1/v?id={name}" for name in ("door", "yard", "door")]
    names = [address.name for address in parse_addresses(urls)]
    assert names == ["http://127.0.0.1/v?id=***", "http://127.0.0.1/v?id=*** (2)"]


@pytest.mark.parametrize(
    "text",
    [
        "concat:a.ts|b.ts",
        "hls+http://127.0.0.1/a",
        "file:///a.mp4",
        "crypto:http://127.0.0.1/a",
        "udp://127.0.0.1",
        "rtsp:///a",
        "rtsp://127.0.0.1:99999/a",
        "rtsp://127.0.0.1/a\r\nCSeq: 1",
        "",
    ],
)
def test_other_protocols_and_malformed_addresses_are_rejected(text):
    with pytest.raises(UserError):
        parse_addresses([text])

"""Requests one HTTP address, without proxies and without redirects to other hosts."""

import string
import urllib.request
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit


class _SameHostRedirectHandler(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *arguments: Any) -> urllib.request.Request | None:
        response, *_, url = arguments
        old, new = urlsplit(request.full_url), urlsplit(url)
        is_same_server = (new.scheme, new.netloc.lower()) == (old.scheme, old.netloc.lower())
        if is_same_server or (new.scheme == "https" and new.netloc.lower() == old.hostname):
            return super().redirect_request(request, *arguments)
        response.close()
        raise ConnectionError("redirects to another server, which is not opened; give that address itself")


class _AuthenticationHandler(urllib.request.HTTPDigestAuthHandler):
    """Answers a Digest challenge, and leaves the others to the Basic handler, where its base class would raise."""

    def http_error_401(self, request: urllib.request.Request, *arguments: Any) -> Any:
        is_digest = arguments[-1].get("www-authenticate", "").lower().startswith("digest")
        return super().http_error_401(request, *arguments) if is_digest else None


def request_url(url: str, timeout_seconds: float) -> HTTPResponse:
    """Return the response for `url`, whose credentials answer a Basic or Digest challenge. Raises OSError.

    No error message contains `url`.
    """
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({}), _SameHostRedirectHandler()]
    if parts.username is not None:
        passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        passwords.add_password(None, host, unquote(parts.username), unquote(parts.password or ""))
        handlers += [_AuthenticationHandler(passwords), urllib.request.HTTPBasicAuthHandler(passwords)]
    path, query = (quote(text, string.punctuation) for text in (parts.path, parts.query))
    try:
        opener = urllib.request.build_opener(*handlers)
        return opener.open(parts._replace(netloc=host, path=path, query=query).geturl(), timeout=timeout_seconds)
    except HTTPError as error:
        error.close()
        hint = "; check the user and the password" if error.code in (401, 403) else ""
        raise ConnectionError(f"the server returned HTTP status {error.code}{hint}") from None
    except URLError as error:
        raise ConnectionError(getattr(error.reason, "strerror", None) or str(error.reason)) from None
    except (HTTPException, ValueError):
        raise ConnectionError("the server's response is not valid HTTP") from None

"""How the commands reach a sidecar over HTTP."""

import os
import ssl
from typing import Any
from urllib.parse import quote

import httpx

from runtrace.contract.addresses import is_loopback
from runtrace_sidecar.errors import UserError


class Unanswered(UserError):
    """The sidecar is away or busy, so the same call may work later."""


class Oversized(UserError):
    pass


class NotFound(UserError):
    pass


_ERRORS = {404: NotFound, 413: Oversized, 503: Unanswered}


def http_client(url: str, token: str | None, timeout: float | None) -> httpx.Client:
    """A client for `url` that goes straight to loopback, whatever the proxy variables say."""
    try:
        base = httpx.URL(url if "://" in url else f"http://{url}")
        if base.scheme not in ("http", "https") or not base.host:
            raise httpx.InvalidURL(url)
        # Loading the trusted certificates takes longer than the rest of a command.
        verify = base.scheme == "https" and ssl.create_default_context(
            cafile=os.environ.get("RUNTRACE_CA_FILE") or None
        )
    except httpx.InvalidURL:
        raise UserError("the address must be a URL such as http://127.0.0.1:4328") from None
    except OSError as error:
        raise UserError(f"cannot read RUNTRACE_CA_FILE: {error.strerror}") from None
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError("the token must be printable ASCII")
    try:
        return httpx.Client(
            base_url=base,
            headers={"authorization": f"Bearer {token}"} if token else {},
            timeout=timeout,
            verify=verify,
            trust_env=not is_loopback(base.host),
        )
    except (ImportError, ValueError):
        raise UserError("the proxy variables must name HTTP proxies") from None


def path_segment(text: str) -> str:
    # Dots too, or an id such as ".." would be read as a step up.
    return quote(text, safe="", errors="replace").replace(".", "%2E")


class Client:
    def __init__(self, url: str, *, admin: bool = True) -> None:
        posting, reading = os.environ.get("RUNTRACE_TOKEN"), os.environ.get("RUNTRACE_ADMIN_TOKEN")
        self._http = http_client(url, (reading or posting) if admin else (posting or reading), 60)
        self.url = self._http.base_url.copy_with(userinfo=b"", query=None)

    def call(self, method: str, path: str, **options: Any) -> Any:
        try:
            response = self._http.request(method, path, **options)
            answer = response.json()
        except httpx.HTTPError as error:
            cause = "its certificate is not trusted" if "CERTIFICATE" in str(error) else "no answer"
            raise Unanswered(
                f"cannot reach a sidecar at {self.url} ({cause}); "
                "start `runtrace serve`, or give its --http address with --to"
            ) from None
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or not (response.is_success or "error" in answer):
            raise UserError(
                f"{self.url} is not a sidecar's --http address ({response.status_code})"
            )
        if response.is_success:
            return answer
        raise _ERRORS.get(response.status_code, UserError)(answer["error"])

"""Who may post runs, and who may read them."""

from hmac import compare_digest
from urllib.parse import urlsplit

from runtrace.contract.addresses import is_loopback
from runtrace.contract.refusals import Forbidden, Unauthorized
from runtrace_sidecar.settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token
        self._admin_token = settings.admin_token
        self.allowed_origins = settings.allowed_origins
        self.posting_is_open = not settings.token
        self.reading_is_open = not (settings.token or settings.admin_token)

    def check_posting(self, authorization: str | None) -> None:
        if not (self.posting_is_open or _bears(authorization, self._token, self._admin_token)):
            raise Unauthorized("the token is missing or wrong; set RUNTRACE_TOKEN to --token")

    def check_reading(self, authorization: str | None) -> None:
        if self.reading_is_open or _bears(authorization, self._admin_token):
            return
        if not self._admin_token:
            raise Forbidden("reading is off: the sidecar has a --token but no --admin-token")
        if _bears(authorization, self._token):
            raise Forbidden("this token may only post runs; use the sidecar's --admin-token")
        raise Unauthorized("this needs the sidecar's --admin-token")


def _bears(authorization: str | None, *tokens: str | None) -> bool:
    scheme, _, given = (authorization or "").partition(" ")
    return scheme.lower() == "bearer" and any(
        token and compare_digest(given.strip().encode(), token.encode()) for token in tokens
    )


def check_host(host: str | None) -> None:
    """Where no token is needed, this stops a web page whose name was rebound to loopback."""
    try:
        if is_loopback(urlsplit(f"//{host or ''}").hostname):
            return
    except ValueError:
        pass
    raise Forbidden("without a token, the Host header must be localhost or a loopback address")

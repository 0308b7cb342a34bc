"""Reads the standard OTEL_EXPORTER_OTLP_* variables, as their specification says."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from runtrace.contract.logs import logger
from runtrace_sidecar.errors import UserError

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER = re.compile(r"[a-z0-9_.-]+=[ -~]*")


@dataclass(frozen=True)
class Backend:
    protocol: str
    url: SplitResult = field(repr=False)
    """For gRPC, only its scheme, host and port count."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    timeout: float | None = 10
    gzip: bool = False
    certificate: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None

    @property
    def authority(self) -> str:
        return self.url.netloc.rpartition("@")[2]

    def __str__(self) -> str:
        """Without the URL's user and query, where secrets may be."""
        path = "" if self.protocol == "grpc" else self.url.path
        return f"{self.url.scheme}://{self.authority}{path} ({self.protocol})"

    def proxy(self) -> str | None:
        """From the usual variables, NO_PROXY among them."""
        proxies = {} if proxy_bypass(self.authority) else getproxies()
        names = ("grpc" if self.protocol == "grpc" else "", self.url.scheme, "all")
        proxy = next(filter(None, map(proxies.get, names)), None)
        if proxy and "://" in proxy and not proxy.startswith(("http://", "https://")):
            raise UserError("the proxy must be an HTTP one; or list the backend in NO_PROXY")
        return proxy if not proxy or "://" in proxy else f"http://{proxy}"

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.client_certificate:
            context.load_cert_chain(self.client_certificate, self.client_key, password="")
        return context


def read_backend(environ: Mapping[str, str]) -> Backend | None:
    """None if no endpoint is set. As specified, a bad number or choice is logged and ignored."""

    def variable(name: str) -> str:
        specific = f"{_PREFIX}TRACES_{name}"
        return specific if environ.get(specific, "").strip() else _PREFIX + name

    def value(name: str) -> str:
        return environ.get(variable(name), "").strip()

    def choice(name: str, default: str, other: str) -> str:
        if value(name).lower() not in ("", default, other):
            logger.warning("%s must be %s or %s; using %s", variable(name), default, other, default)
        return other if value(name).lower() == other else default

    def file(name: str) -> Path | None:
        if value(name) and not Path(value(name)).is_file():
            raise UserError(f"{variable(name)} names no file: {value(name)}")
        return Path(value(name)) if value(name) else None

    if not (endpoint := value("ENDPOINT")):
        return None
    protocol = choice("PROTOCOL", "http/protobuf", "grpc")
    if protocol == "grpc" and "://" not in endpoint:
        endpoint = f"{'http' if value('INSECURE').lower() == 'true' else 'https'}://{endpoint}"
    url = _url(variable("ENDPOINT"), endpoint)
    if protocol != "grpc" and "TRACES" not in variable("ENDPOINT"):
        url = url._replace(path=url.path.removesuffix("/") + "/v1/traces")
    timeout = value("TIMEOUT") or "10000"
    if not timeout.isdecimal():
        logger.warning("%s must be whole milliseconds; using 10000", variable("TIMEOUT"))
        timeout = "10000"
    backend = Backend(
        protocol,
        url,
        _headers(variable("HEADERS"), value("HEADERS")),
        min(int(timeout) / 1000, 1e6) or None,
        choice("COMPRESSION", "none", "gzip") == "gzip",
        file("CERTIFICATE"),
        file("CLIENT_CERTIFICATE"),
        file("CLIENT_KEY"),
    )
    _check_tls(backend)
    backend.proxy()
    return backend


def _url(variable: str, endpoint: str) -> SplitResult:
    try:
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    raise UserError(f"{variable} must be a URL such as http://localhost:4318")


def _headers(variable: str, text: str) -> dict[str, str]:
    # Not the SDK's parser: it logs an entry that it cannot read, secret and all.
    headers = {}
    for number, entry in enumerate(filter(str.strip, text.split(",")), 1):
        name, equals, value = entry.partition("=")
        name, value = name.strip().lower(), unquote(value.strip()).strip()
        if not _HEADER.fullmatch(name + equals + value):
            raise UserError(f"entry {number} of {variable} must be name=value, in printable ASCII")
        headers[name] = value
    return headers


def _check_tls(backend: Backend) -> None:
    if bool(backend.client_certificate) != bool(backend.client_key):
        raise UserError(f"{_PREFIX}CLIENT_CERTIFICATE and {_PREFIX}CLIENT_KEY go together")
    if backend.certificate or backend.client_certificate:
        try:
            backend.tls_context()
        except OSError as error:
            raise UserError(
                f"the {_PREFIX}* certificate and key files must be unencrypted PEM: "
                f"{error.strerror}"
            ) from None

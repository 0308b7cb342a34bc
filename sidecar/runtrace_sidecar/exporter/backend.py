"""Reads the standard OTEL_EXPORTER_OTLP_* variables, as their specification says."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from runtrace.contract.logs import logger
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.exporter.headers import Headers, HeadersFile, parse_variable
from runtrace_sidecar.exporter.proxies import proxy_for

_PREFIX = "OTEL_EXPORTER_OTLP_"


@dataclass(frozen=True)
class Backend:
    protocol: str
    url: SplitResult = field(repr=False)
    """For gRPC, only its scheme, host and port count."""
    headers: Headers = field(default_factory=dict, repr=False)
    timeout: float | None = 10
    gzip: bool = False
    certificate: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None
    headers_file: HeadersFile | None = None
    target: str | None = None
    """A `unix:` or `dns:` name, as gRPC writes them, to connect to instead of the URL's host."""

    @property
    def authority(self) -> str:
        return self.url.netloc.rpartition("@")[2]

    def __str__(self) -> str:
        """Without the URL's user and query, where secrets may be."""
        if self.socket_path:
            return f"{self.target} ({self.protocol})"
        path = "" if self.protocol == "grpc" else self.url.path
        return f"{self.url.scheme}://{self.authority}{path} ({self.protocol})"

    def proxy(self) -> str | None:
        return None if self.socket_path else proxy_for(self.url, grpc=self.protocol == "grpc")

    @property
    def socket_path(self) -> str | None:
        scheme, _, path = (self.target or "").partition(":")
        return path.removeprefix("//") if scheme == "unix" else None

    def current_headers(self) -> Headers:
        return self.headers | self.headers_file.current() if self.headers_file else self.headers

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.client_certificate:
            context.load_cert_chain(self.client_certificate, self.client_key, password="")
        return context


def read_backend(environ: Mapping[str, str], headers_file: Path | None = None) -> Backend | None:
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
    is_grpc, target = protocol == "grpc", None
    if endpoint.startswith("unix:"):
        target, endpoint = endpoint, f"{'https' if value('CERTIFICATE') else 'http'}://localhost"
    elif is_grpc and endpoint.startswith("dns:"):
        target, endpoint = endpoint, endpoint.removeprefix("dns:").rpartition("/")[2]
    if is_grpc and "://" not in endpoint:
        endpoint = f"{'http' if value('INSECURE').lower() == 'true' else 'https'}://{endpoint}"
    url = _url(variable("ENDPOINT"), endpoint)
    if not is_grpc and (target or "TRACES" not in variable("ENDPOINT")):
        url = url._replace(path=url.path.removesuffix("/") + "/v1/traces")
    timeout = value("TIMEOUT") or "10000"
    if not timeout.isdecimal():
        logger.warning("%s must be whole milliseconds; using 10000", variable("TIMEOUT"))
        timeout = "10000"
    backend = Backend(
        protocol,
        url,
        parse_variable(value("HEADERS"), variable("HEADERS"), binary=is_grpc),
        min(int(timeout) / 1000, 1e6) or None,
        choice("COMPRESSION", "none", "gzip") == "gzip",
        file("CERTIFICATE"),
        file("CLIENT_CERTIFICATE"),
        file("CLIENT_KEY"),
        HeadersFile(headers_file, binary=is_grpc) if headers_file else None,
        target,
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
    needs_grpc = "; a dns: name needs the protocol grpc" if endpoint.startswith("dns:") else ""
    raise UserError(f"{variable} must be a URL such as http://localhost:4318{needs_grpc}")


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

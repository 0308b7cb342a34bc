"""The sidecar's settings, checked once. Errors name the flag and what it accepts."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from runtrace.contract.addresses import is_loopback
from runtrace.contract.limits import MIB
from runtrace.contract.masking import redactor
from runtrace_sidecar.errors import UserError

MIN_DISK = 8 * MIB
DEFAULT_HOST_TIMEOUT = 60
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)
_TOKEN = re.compile(r"[!-~]+")


class Address(NamedTuple):
    """A TCP address or, with no port, the path of a Unix socket."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, flag: str, text: str) -> "Address":
        if flag == "--grpc" and text.startswith("unix:"):
            return cls(text.removeprefix("unix:").removeprefix("//"), None)
        host, _, port = text.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise UserError(f"{flag} must be HOST:PORT, such as 127.0.0.1:4327, not {text!r}")
        return cls(host.strip("[]"), int(port))

    @property
    def is_local(self) -> bool:
        return self.port is None or is_loopback(self.host)

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UserError(f"--max-disk must be a size such as 500MiB or 2GB, not {text!r}")
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_origin(text: str) -> str:
    """An origin as browsers write it."""
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*://[^/*@\s]+)/?", text.lower())
    if not match:
        raise UserError(f"--allow-origin must be like https://shop.example, not {text!r}")
    return match[1].removesuffix(":443" if match[1].startswith("https:") else ":80")


@dataclass(frozen=True)
class Settings:
    grpc: Address
    http: Address
    metrics: Address
    data_dir: Path
    max_disk: int
    content: frozenset[str] = frozenset()
    allowed_attributes: frozenset[str] = frozenset()
    redact: tuple[str, ...] = ()
    allowed_origins: frozenset[str] = frozenset()
    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    require_backend: bool = False
    trace_url: str | None = None
    headers_file: Path | None = None
    sweeps_spool: bool = True
    spool_dir: Path | None = None
    """None is the default one."""
    host_timeout: float = DEFAULT_HOST_TIMEOUT

    def __post_init__(self) -> None:
        if self.max_disk < MIN_DISK:
            raise UserError(f"--max-disk must be at least {MIN_DISK // MIB}MiB")
        if not self.host_timeout > 0:
            raise UserError("--host-timeout must be above 0 seconds")
        for flag, address in (("--grpc", self.grpc), ("--http", self.http)):
            if not (address.is_local or self.token):
                raise UserError(f"{flag} {address} is not on loopback, so it needs --token")
        for flag, token in (("--token", self.token), ("--admin-token", self.admin_token)):
            if token and not _TOKEN.fullmatch(token):
                raise UserError(f"{flag} must be printable ASCII with no space or line break")
        if self.token and self.token == self.admin_token:
            raise UserError("--admin-token must differ from --token, which a browser may hold")
        if self.trace_url and not (
            "{traceId}" in self.trace_url and urlsplit(self.trace_url).scheme in ("http", "https")
        ):
            raise UserError("--trace-url must be like http://localhost:16686/trace/{traceId}")
        try:
            redactor(self.redact)
        except ValueError as error:
            raise UserError(f"--redact takes email or a pattern, and {error}") from None
        self._check_tls()

    def _check_tls(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise UserError("--tls-cert and --tls-key go together")
        if self.tls_cert:
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
            except OSError as error:
                raise UserError(
                    "--tls-cert and --tls-key must be a matching pair of unencrypted PEM files: "
                    f"{error.strerror}"
                ) from None

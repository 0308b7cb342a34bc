"""The default addresses, and which addresses stay on this machine."""

import ipaddress

DEFAULT_GRPC = "127.0.0.1:4327"
DEFAULT_HTTP = "127.0.0.1:4328"
DEFAULT_METRICS = "127.0.0.1:4329"

SERVICE = "runtrace.v1.RunTraceService"
EXPORT_METHOD = f"/{SERVICE}/Export"


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"

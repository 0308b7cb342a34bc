"""Chooses the proxy for the backend, from the usual variables."""

import ipaddress
from contextlib import suppress
from urllib.parse import SplitResult
from urllib.request import getproxies, proxy_bypass

from runtrace_sidecar.errors import UserError


def proxy_for(url: SplitResult, *, grpc: bool) -> str | None:
    proxies = getproxies()
    if proxy_bypass(url.netloc.rpartition("@")[2]) or _is_listed(url, proxies.get("no", "")):
        return None
    names = ("grpc" if grpc else "", url.scheme, "all")
    proxy = next(filter(None, map(proxies.get, names)), None)
    if proxy and "://" in proxy and not proxy.startswith(("http://", "https://")):
        raise UserError("the proxy must be an HTTP one; or list the backend in NO_PROXY")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _is_listed(url: SplitResult, no_proxy: str) -> bool:
    """urllib compares only text. Go and curl also take ranges, and IPv6 without brackets."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(" []"), strict=False)
            if ipaddress.ip_address(url.hostname or "") in network:
                return True
    return False

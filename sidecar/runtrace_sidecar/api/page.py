"""Serves the page's files. They hold no data, so they need no token."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "referrer-policy": "no-referrer",
}


def page_routes() -> list[Route]:
    return [
        _route("/" if file.name == "index.html" else f"/{file.name}", file.read_bytes(), kind)
        for file in (files("runtrace_sidecar") / "page").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    ]


def _route(path: str, body: bytes, media_type: str) -> Route:
    async def serve(request: Request) -> Response:
        return Response(body, headers=_HEADERS, media_type=media_type)

    return Route(path, serve)

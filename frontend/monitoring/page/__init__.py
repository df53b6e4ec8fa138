"""The status page's files. They hold nothing about the cluster, so they need no key."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # The icon, and attached pictures.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser then refuses to parse any string as markup.
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_routes() -> list[Route]:
    async def send(content: bytes, media_type: str, _: Request) -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return [
        Route(
            "/" if file.name == "index.html" else f"/page/{file.name}",
            partial(send, file.read_bytes(), media_type),
            include_in_schema=False,
        )
        for file in files(__name__).iterdir()
        if (media_type := _TYPES.get(file.name.rpartition(".")[2]))
    ]

"""The web console: static files that call the same API as any client. Every URL in them is relative."""

from functools import cache
from pathlib import Path

from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from gateway.access.keys import Caller
from gateway.api.route import PathParams
from gateway.errors import ApiError
from gateway.requests.services import Services

# Not from `mimetypes`, which on Windows may call a script plain text.
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
FOLDERS = ("static", "vendor")  # ours, and libraries as their makers publish them
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # the browser refuses innerHTML and its like
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    paths = [path for folder in FOLDERS for path in Path(__file__).with_name(folder).iterdir()]
    return {path.name: path.read_bytes() for path in paths if path.suffix in TYPES}


async def static(services: Services, caller: Caller, path: PathParams) -> Response:
    name = path.get("name", "index.html")
    if name not in _files():
        raise ApiError("The console has no such file. Its page is at /.", status=404)
    return Response(_files()[name], headers=HEADERS, media_type=TYPES[Path(name).suffix])


class _Home(Response):
    """A relative redirect, which holds behind a path prefix. Gradio's address often ends in a slash."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        slashes = len(scope["raw_path"]) - len(scope["raw_path"].rstrip(b"/"))
        await RedirectResponse("../" * slashes or "./")(scope, receive, send)


async def gradio_chat(services: Services, caller: Caller, path: PathParams) -> Response:
    return _Home()

"""The search page's server: its socket, and the warm-up before the first request."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from itm.errors import ItmError
from itm.progress import log
from itm.search import Searcher
from itm.views.app import LOOPBACK_HOSTS, create_app


def create_listener(host: str, port: int) -> socket.socket:
    """Bind `host` and `port`. Call this first, so that a port in use is reported before the model loads."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ItmError(f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host.") from error


def serve_page(
    searcher: Searcher, listener: socket.socket, shortlist: int | None, on_ready: Callable[[str], object]
) -> None:
    """Serve `searcher` on `listener` until interrupted. `on_ready` receives the page's URL."""
    host, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    app = create_app(searcher, shortlist, {*LOOPBACK_HOSTS, host} if is_loopback else None)
    # This fills the cache now, while progress can be shown.
    searcher.collection.image_gallery, searcher.collection.calibration  # noqa: B018
    if searcher.model.config.text:
        searcher.model.encoders.text_encoder  # noqa: B018
    if not is_loopback:
        log.warning(f"Anyone who can reach {host} port {port} can see the store's images: the page has no password.")
    with suppress(KeyboardInterrupt):
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", limit_concurrency=128)).run([listener])

"""The search page and its JSON API."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from itm.errors import ItmError, format_count
from itm.files.reading import read_stat_signature
from itm.progress import log
from itm.search import PairExplanation, QueryImage, Searcher
from itm.search.image_files import encode_thumbnail
from itm.search.name_filter import QueryError
from itm.views.explanation_plot import render_explanation
from itm.views.parameters import (
    MAX_QUERY_CHARACTERS,
    MAX_REPEATS,
    MAX_RESULTS,
    ExplainParameters,
    ImageParameters,
    Parameters,
    SearchParameters,
    check_repeats,
    format_validation_error,
)
from itm.views.plot_style import TEMPLATES, capitalize_model_names
from itm.views.results import MATCH_THRESHOLD

MAX_UPLOAD_BYTES = 25_000_000
THUMBNAIL_SIZE, LARGE_IMAGE_SIZE = 400, 1200  # The longer side of a served image, in pixels.
# It omits the name, so that the response for an excluded image equals that for any missing one.
IMAGE_NOT_FOUND_MESSAGE = "The store has no image of that name."
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(
    searcher: Searcher, shortlist: int | None = None, hosts: Collection[str] | None = LOOPBACK_HOSTS
) -> FastAPI:
    """Create the application for `searcher`. It responds only to the host names in `hosts`.

    With `hosts=None` it responds to any name, and no response contains a local path.
    """
    has_image_files = _has_image_files(searcher)
    # The documentation pages are disabled because they load scripts from other hosts.
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None, dependencies=[Depends(check_repeats)])
    _add_error_and_origin_handlers(app, hosts)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    # The model handles one request at a time. A separate small pool decodes images, which bounds their memory.
    model_executor, decode_executor = ThreadPoolExecutor(1), ThreadPoolExecutor(2)

    async def run_in_executor[T](function: Callable[[], T], executor: ThreadPoolExecutor = model_executor) -> T:
        return await asyncio.get_running_loop().run_in_executor(executor, function)

    def read_stored_image(name: str) -> QueryImage:
        searcher.update_store()
        if name not in searcher.collection.image_files:
            raise HTTPException(404, IMAGE_NOT_FOUND_MESSAGE)
        return searcher.queries.read_stored_image(name)

    async def create_upload_preview(data: bytes) -> bytes:
        try:
            return await run_in_executor(lambda: encode_thumbnail(data, LARGE_IMAGE_SIZE), decode_executor)
        except ItmError as error:
            raise QueryError(str(error)) from error

    async def read_request_image(request: Request, image: str | None) -> QueryImage:
        """Return the image in the body of `request`, or else the stored `image`, which is never opened as a path."""
        if (request.method == "POST") == (image is not None):
            raise QueryError("Give either image=NAME, or an image as the body of a POST.")
        if image is not None:
            return await run_in_executor(lambda: read_stored_image(image))
        data = await _read_upload(request)
        try:
            return await run_in_executor(lambda: searcher.queries.read_image(data))
        except ItmError:
            # If the upload itself is invalid, this raises an error that the client may see.
            await create_upload_preview(data)
            raise

    async def explain_request(request: Request, parameters: ExplainParameters) -> PairExplanation:
        query_image = await read_request_image(request, parameters.image)
        return await run_in_executor(lambda: searcher.explain(query_image, parameters.caption))

    async def build_json_response(content: object) -> Response:
        """Serialize `content` with `json`, which accepts any file name, unlike `JSONResponse`."""
        headers = await run_in_executor(lambda: _get_store_headers(searcher), decode_executor)
        return Response(json.dumps(content), 200, headers, "application/json")

    async def build_hits_response(search_function: Callable[[], list[Any]]) -> Response:
        result = await run_in_executor(search_function)
        return await build_json_response(result if hosts is not None else [hit | {"path": None} for hit in result])

    async def search_text(parameters: SearchParameters, text: str, like: QueryImage | None = None) -> Response:
        options: dict[str, Any] = parameters.to_search_options() | {
            "shortlist": shortlist,
            "like": like,
            "unwanted": parameters.negatives,
        }
        return await build_hits_response(lambda: searcher.search_texts([text], **options)[0])

    @lru_cache(maxsize=512)
    def get_cached_jpeg(path: Path, stat_signature: int, max_side: int) -> bytes:
        return encode_thumbnail(path, max_side)

    @app.get("/")
    async def get_page() -> Response:
        page = await run_in_executor(lambda: _render_page(searcher, has_image_files, hosts is None))
        return HTMLResponse(page.encode(errors="backslashreplace"))

    @app.get("/photo")
    async def get_image(request: Request, parameters: Annotated[ImageParameters, Query()]) -> Response:
        def build_response() -> Response:
            image_files = searcher.collection.image_files
            if parameters.name not in image_files:
                raise HTTPException(404, IMAGE_NOT_FOUND_MESSAGE)
            path = image_files.get_path(parameters.name)
            stat_signature = read_stat_signature(path)
            # The client must revalidate, because the image may be removed from the store.
            headers = {"Cache-Control": "private, no-cache", "ETag": f'"{stat_signature}"'}
            if request.headers.get("if-none-match") == headers["ETag"]:
                return Response(status_code=304, headers=headers)
            max_side = LARGE_IMAGE_SIZE if parameters.large else THUMBNAIL_SIZE
            return Response(get_cached_jpeg(path, stat_signature, max_side), 200, headers, "image/jpeg")

        try:
            return await run_in_executor(build_response, decode_executor)
        except ItmError as error:
            raise HTTPException(404, _get_client_message(error, hosts is None)) from error

    @app.post("/api/preview")
    async def get_upload_preview(request: Request, _: Annotated[Parameters, Query()]) -> Response:
        """Return the upload as the model decodes it. Browsers cannot show TIFF, and rotate only some formats."""
        return Response(await create_upload_preview(await _read_upload(request)), media_type="image/jpeg")

    @app.api_route("/api/search", methods=["GET", "POST"])
    async def search_store(request: Request, parameters: Annotated[SearchParameters, Query()]) -> Response:
        if (parameters.text is not None) == (parameters.image is not None or request.method == "POST"):
            raise QueryError(
                "Give one of text=WORDS, image=NAME, or a POST of an image. /api/like accepts a text with an image."
            )
        if parameters.text is not None:
            return await search_text(parameters, parameters.text)
        if parameters.negatives:
            raise QueryError("not=WORDS applies only to searches for images, and this searches for captions.")
        query_image = await read_request_image(request, parameters.image)
        return await build_hits_response(
            lambda: searcher.search_captions(query_image, shortlist=shortlist, **parameters.to_search_options())
        )

    @app.api_route("/api/like", methods=["GET", "POST"])
    async def search_similar(request: Request, parameters: Annotated[SearchParameters, Query()]) -> Response:
        query_image = await read_request_image(request, parameters.image)
        if parameters.text is not None:
            return await search_text(parameters, parameters.text, query_image)
        return await build_hits_response(
            lambda: searcher.search_like(
                query_image, shortlist=shortlist, unwanted=parameters.negatives, **parameters.to_search_options()
            )
        )

    @app.api_route("/api/explain", methods=["GET", "POST"])
    async def explain_pair(request: Request, parameters: Annotated[ExplainParameters, Query()]) -> Response:
        return await build_json_response((await explain_request(request, parameters)).numbers())

    @app.api_route("/api/picture", methods=["GET", "POST"])
    async def draw_figure(request: Request, parameters: Annotated[ExplainParameters, Query()]) -> Response:
        result = await explain_request(request, parameters)
        return Response(await run_in_executor(lambda: render_explanation(result, dpi=200)), media_type="image/png")

    return app


def _get_client_message(error: ItmError, is_public: bool) -> str:
    """Return the message of `error` for a client. Any error but a `QueryError` may contain a local path."""
    if not is_public or isinstance(error, QueryError):
        return str(error)
    log.warning(str(error))
    return "The server cannot complete this request. Its log has the cause."


def _has_image_files(searcher: Searcher) -> bool:
    """Return whether the image files are available. Only imported features may be served without them."""
    image_files = searcher.collection.image_files
    try:
        image_files.check_files_exist()
    except ItmError as error:
        if image_files.directory or not image_files.is_imported or not searcher.queries.has_images:
            raise
        log.warning(f"The page shows names without images. {error}")
        return False
    return True


def _get_store_headers(searcher: Searcher) -> dict[str, str]:
    """Return the response headers from which the page updates its image URLs and its counts."""
    collection = searcher.collection
    summary = _format_counts(len(collection.image_files.names), len(collection.selected_captions))
    return {"Store-Version": collection.version, "Store-Summary": summary}


def _format_counts(image_count: int, caption_count: int) -> str:
    return format_count(image_count, "image") + (
        f" and {format_count(caption_count, 'caption')}" if caption_count else ""
    )


def _render_page(searcher: Searcher, has_image_files: bool, is_public: bool) -> str:
    """Render the page. If the store or directory cannot be read, the page is still returned, and shows the error."""
    try:
        searcher.update_store()
        collection = searcher.collection
        image_names, captions, error_message = collection.image_files.names, collection.selected_captions, None
    except ItmError as error:
        image_names, captions, error_message = [], [], _get_client_message(error, is_public)
    sampled_captions = dict.fromkeys(captions[:: max(1, len(captions) // 11)])
    return TEMPLATES.get_template("search.html").render(
        model=capitalize_model_names(searcher.model.name),
        store_summary=_format_counts(len(image_names), len(captions)),
        has_captions=bool(captions),
        examples=[caption for caption in sampled_captions if len(caption) <= 80][:3],
        error_message=error_message,
        accepts_uploads=not searcher.model.config.images.imported,
        has_image_files=has_image_files,
        limits={
            "characters": MAX_QUERY_CHARACTERS,
            "bytes": MAX_UPLOAD_BYTES,
            "results": MAX_RESULTS,
            "repeats": MAX_REPEATS,
            "matchThreshold": MATCH_THRESHOLD,
        },
    )


async def _read_upload(request: Request) -> bytes:
    """Return the body of `request`. Raise as soon as it is known to exceed `MAX_UPLOAD_BYTES`."""
    too_large_error = HTTPException(
        413, f"The image exceeds the limit of {MAX_UPLOAD_BYTES // 1_000_000} MB. Scale it down."
    )
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the image itself as the body, not a form: curl --data-binary @image.jpg")
    content_length = request.headers.get("content-length", "")
    if content_length.isdecimal() and float(content_length) > MAX_UPLOAD_BYTES:
        raise too_large_error
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_UPLOAD_BYTES:
                raise too_large_error
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected during the upload.") from None
    return bytes(data)


def _add_error_and_origin_handlers(app: FastAPI, hosts: Collection[str] | None) -> None:
    """Make `app` reject other origins and hosts outside `hosts`, and return every error in one JSON format."""

    def build_error_response(status: int, message: str) -> Response:
        return JSONResponse({"error": message.encode(errors="backslashreplace").decode()}, status)

    @app.middleware("http")
    async def check_same_origin(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if hosts is not None and name not in hosts:  # Otherwise another site could point its own name at this address.
            response = build_error_response(
                403, "The Host header must be localhost. `itm serve --host` allows other hosts."
            )
        elif origin is not None and origin.lower().partition("://")[2] != host:
            response = build_error_response(403, "Cross-origin requests are rejected.")
        else:
            response = await call_next(request)
        response.headers.update(HEADERS)
        return response

    def handle_http_error(request: Request, error: Any) -> Response:
        return build_error_response(error.status_code, error.detail)

    def handle_user_error(request: Request, error: Any) -> Response:
        return build_error_response(400, _get_client_message(error, hosts is None))

    def handle_invalid_parameter(request: Request, error: Any) -> Response:
        return build_error_response(400, format_validation_error(error.errors()[0]))

    app.add_exception_handler(RequestValidationError, handle_invalid_parameter)
    app.add_exception_handler(HTTPException, handle_http_error)
    app.add_exception_handler(ItmError, handle_user_error)

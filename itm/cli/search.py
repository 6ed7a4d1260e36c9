"""The commands that use a model: search, explain, serve and embed."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

from itm import pipeline
from itm.cli.common import PATH, Command, image_directory_option, json_option, main, print_result, with_compute_options
from itm.errors import format_count
from itm.progress import log
from itm.views import results

shortlist_option = click.option(
    "--shortlist",
    type=click.IntRange(0),
    metavar="K",
    help="Rerank the top K candidates; 0 scores all.  [default: 100 to 300, or all of up to 1,000]",
)
queries_option = click.option(
    "--queries", metavar="FILE", help="A file with one text per line; - reads standard input."
)


def with_model_options(command: Command) -> Command:
    """Add MODEL and the other arguments of `pipeline.load` to `command`."""
    for decorator in (
        with_compute_options,
        click.option(
            "--weights", metavar="NAME_OR_PATH", help="The model that indexes a directory.  [default: SigLIP 2]"
        ),
        image_directory_option,
        click.option("--exclude", multiple=True, metavar="GLOB", help="Skip these images or directories. Repeatable."),
        click.option(
            "--in", "within", multiple=True, metavar="GLOB", help="Only these images or directories. Repeatable."
        ),
        click.option("--store", type=PATH, help="The store or image directory to search.  [default: the model's own]"),
        click.argument("run", metavar="MODEL|IMAGE_DIRECTORY"),
    ):
        command = decorator(command)
    return command


@main.command()
@with_model_options
@click.argument("text", required=False)
@click.option("--image", metavar="IMAGE", help="Find captions for this image: a file, or a name in the store.")
@click.option("--like", metavar="IMAGE", help="Find similar images, which also match TEXT if it is given.")
@click.option("--not", "unwanted", multiple=True, metavar="TEXT", help="Demote images that show this. Repeatable.")
@queries_option
@click.option("--top", type=click.IntRange(1), default=10, metavar="N", help="The number of results.")
@click.option("--min-confidence", type=click.FloatRange(0, 1), default=0, metavar="P", help="Omit hits below P.")
@shortlist_option
@click.option("--paths", is_flag=True, help="Print only the images' paths, one per line.")
@json_option
def search(
    text: str | None,
    image: str | None,
    like: str | None,
    unwanted: tuple[str, ...],
    within: tuple[str, ...],
    queries: str | None,
    top: int,
    min_confidence: float,
    shortlist: int | None,
    paths: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Find the images that match TEXT, the images similar to an image, or the captions that match one.

    MODEL is a run or a dual encoder's store. An IMAGE_DIRECTORY is indexed on first use, and needs no captions.
    """
    query_count = sum(query is not None for query in (text, image, queries))
    if query_count > 1 or (not query_count and like is None):
        raise click.UsageError('Give either "some text", --image IMAGE, --like IMAGE or --queries FILE.')
    if image is not None and (like is not None or unwanted):
        raise click.UsageError("--image searches for captions, and --like and --not apply only to searches for images.")
    if paths and as_json:
        raise click.UsageError("Give --paths or --json, not both. The JSON has each hit's path.")
    _reduce_garbage_collection()
    from itm.patterns import parse_patterns
    from itm.search.queries import read_queries

    texts = [] if queries is None else read_queries(queries)
    searcher = pipeline.load(**options)
    search_options: dict[str, Any] = {"top": top, "shortlist": shortlist, "min_confidence": min_confidence}
    search_options["within"] = parse_patterns(within)  # It applies to the query, whose own image may be outside it.
    hit_lists: list[Any]
    if image is not None:
        hit_lists = [searcher.search_captions(image, **search_options)]
    elif not query_count and like is not None:
        hit_lists = [searcher.search_like(like, unwanted=unwanted, **search_options)]
    else:
        hit_lists = searcher.search(texts if text is None else [text], like=like, unwanted=unwanted, **search_options)
    for hits in hit_lists:
        if warning := (results.get_confidence_warning(hits) if query_count or not hits else None):
            log.warning(f"{results.escape_control_characters(hits.query[:60])}: {warning}" if texts else warning)
    if paths:
        click.echo(b"".join(os.fsencode(path) + b"\n" for path in results.list_paths(hit_lists)), nl=False)
    elif texts:
        print_result(hit_lists, as_json, results.format_hit_lists)
    elif hit_lists[0] or as_json:
        print_result(hit_lists[0], as_json, results.format_hits)


@main.command()
@with_model_options
@click.argument("image")
@click.argument("caption")
@click.option("--out", type=PATH, metavar="F.png", help="Write the figure: .png, .pdf or .svg.")
@json_option
def explain(image: str, caption: str, out: Path | None, as_json: bool, **options: Any) -> None:
    """Show why IMAGE and CAPTION get their score. IMAGE is a file, or a name in the store."""
    if out:
        from itm.views.explanation_plot import check_figure_path, draw

        check_figure_path(out, image)
    explanation = pipeline.load(**options).explain(image, caption)
    if out:
        draw(explanation, out)
        log.info(f"Wrote {out}")
    print_result(explanation.numbers(), as_json, results.format_explanation)


@main.command()
@with_model_options
@click.option("--host", default="127.0.0.1", help="The address to listen on. The page has no password.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="0 selects any free port.")
@shortlist_option
def serve(host: str, port: int, shortlist: int | None, **options: Any) -> None:
    """Search in a browser, or through a JSON API."""
    from itm.views import server

    with server.create_listener(host, port) as listener:
        server.serve_page(
            pipeline.load(**options), listener, shortlist, on_ready=lambda url: click.echo(f"Serving on {url}")
        )


@main.command()
@with_model_options
@click.option("--out", type=PATH, required=True, metavar="F.parquet", help="The file to write.")
@queries_option
@json_option
def embed(run: str, as_json: bool, **options: Any) -> None:
    """Write the vectors of the store's images, or of --queries, for a vector database."""
    result = pipeline.embed(run, **options)
    summary = f"{result['out']}: {format_count(result['rows'], 'vector')} of dimension {result['width']}"
    print_result(result, as_json, lambda _: summary)


def _reduce_garbage_collection() -> None:
    """Skip most collections of torch's objects. During import and at exit, they take a sixth of a short search."""

    def freeze_objects() -> None:
        if "triton" not in sys.modules:  # Its bindings report every object that is not collected as a leak.
            gc.freeze()

    gc.set_threshold(1_000_000)
    atexit.register(freeze_objects)

"""`itm extract-images`, `itm extract-text` and `itm forget`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import (
    PATH,
    json_option,
    main,
    print_result,
    prune_option,
    split_option,
    store_output_option,
    with_column_options,
    with_compute_options,
)
from itm.errors import format_count


@main.command("extract-images")
@click.argument("folder", type=PATH, metavar="DIR")
@store_output_option
@click.option("--manifest", type=PATH, metavar="FILE", help="Only the images that this caption file names.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Skip these images or directories. Repeatable.")
@click.option(
    "--detector",
    help="siglip, bottom-up, grid or detr.  [default: the store's own; else the one that --weights belongs to; "
    "else bottom-up on CUDA with detectron2; else siglip]",
)
@click.option("--weights", metavar="NAME_PATH_OR_URL", help="The detector's weights.")
@prune_option
@with_column_options
@with_compute_options
@json_option
def extract_images(as_json: bool, **options: Any) -> None:
    """Extract the features of 36 regions from each image under DIR."""
    template = "{store}: {images:,} images, {extracted:,} extracted now, {unreadable:,} skipped"
    result = pipeline.extract_images(**options)
    print_result(result, as_json, lambda _: template.format(**result, unreadable=len(result["skipped"])))


@main.command("extract-text")
@click.argument("manifest", type=PATH)
@store_output_option
@split_option
@click.option(
    "--encoder",
    metavar="NAME_OR_PATH",
    help="A BERT-like model, a dual encoder, or 'none' to keep only the captions, which is enough for text=bigru.  "
    "[default: the run's or the store's own; else the text tower of the store's dual encoder; else BERT]",
)
@click.option("--from-folders", is_flag=True, help="Use each image's directory under MANIFEST as its class.")
@click.option("--run", type=PATH, help="Also cache this run's word vectors, for search.")
@prune_option
@with_column_options
@with_compute_options
@json_option
def extract_text(as_json: bool, **options: Any) -> None:
    """Encode the captions of MANIFEST with a frozen text encoder.

    MANIFEST is a caption file, a directory of images with captions, or a store that already contains captions.
    """

    print_result(pipeline.extract_text(**options), as_json, _format_text_extraction)


def _format_text_extraction(result: dict[str, Any]) -> str:
    negative_count = result["wrong_captions"]
    negatives = f", {format_count(negative_count, 'negative caption')}" if negative_count else ""
    template = "{store}: {captions:,} captions{negatives}, {encoded:,} texts encoded now, {cut:,} truncated"
    return template.format(**result, negatives=negatives)


@main.command()
@click.argument("store", type=PATH)
@click.argument("source", type=PATH)
@prune_option
@json_option
def forget(as_json: bool, **options: Any) -> None:
    """Remove an image directory or a caption file from a store.

    SOURCE need not exist any more, and is never modified. `itm info STORE` lists the sources.
    """
    template = "{store}: removed {source}, with {images:,} images and {captions:,} captions"
    print_result(pipeline.forget(**options), as_json, template.format_map)

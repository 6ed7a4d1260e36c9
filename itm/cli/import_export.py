"""`itm import`, `itm export` and `itm compare`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import (
    PATH,
    allow_missing_option,
    json_option,
    main,
    print_result,
    prune_option,
    store_output_option,
)
from itm.errors import format_count

features_id_option = click.option(
    "--features-id", metavar="NAME", help="Your name for the features' origin. Different names never mix."
)


@main.group("import")
def import_group() -> None:
    """Import other projects' features or checkpoints."""


@import_group.command()
@click.argument("source", type=PATH)
@store_output_option
@features_id_option
@prune_option
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="One setting, such as shard_size=256.")
@json_option
def features(as_json: bool, assignments: tuple[str, ...], **options: Any) -> None:
    """Import a SCAN precomp directory, bottom-up TSV files, .npz files or HDF5 files.

    The same command resumes an interrupted import, and imports only what has changed.
    """
    from itm.config import read_overrides

    print_result(
        pipeline.import_features(settings=read_overrides(None, assignments), **options), as_json, _format_import
    )


def _format_import(result: dict[str, Any]) -> str:
    details = [
        "{} x {} features".format(*result["shape"]),
        "boxes" if result["boxes"] else "no boxes",
        format_count(result["captions"], "caption"),
    ]
    if result["folded"]:
        details.append(f"{format_count(result['folded'], 'duplicate row')} merged")
    line = "{store}: {images:,} images, {imported:,} imported now".format_map(result)
    return f"{line} ({result['kind']}: {', '.join(details)})"


@main.command()
@click.argument("store", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A new directory, or that of an earlier export.")
@click.option("--repeat-captions", is_flag=True, help="Repeat the captions of an image that has fewer than five.")
@allow_missing_option
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Write a store in SCAN's precomp layout, for other codebases."""
    print_result(pipeline.export(**options), as_json, _format_export)


def _format_export(result: dict[str, Any]) -> str:
    splits = (f"{name} ({format_count(counts['images'], 'image')})" for name, counts in result["splits"].items())
    return f"{result['folder']}: {', '.join(splits)}, {'with' if result['boxes'] else 'without'} boxes"


@main.command()
@click.argument("first", type=PATH, metavar="STORE_A")
@click.argument("second", type=PATH, metavar="STORE_B")
@json_option
def compare(as_json: bool, **options: Any) -> None:
    """Measure the similarity of the boxes and features in two stores of the same images."""
    print_result(pipeline.compare_stores(**options), as_json, _format_comparison)


_COMPARISON_LINES = {
    "iou": "Box overlap (IoU)         {:.3f}",
    "iou_50": "  regions at 0.5 or more  {:.1%}",
    "iou_90": "  regions at 0.9 or more  {:.1%}",
    "cosine": "Feature cosine            {:.3f}",
    "cosine_50": "  at IoU 0.5 or more      {:.3f}",
    "cosine_any": "  of any two regions      {:.3f}",
}


def _format_comparison(result: dict[str, Any]) -> str:
    heading = "Images: {images:,} in both stores, {only_first:,} only in the first, {only_second:,} only in the second"
    key = "iou" if result["matched_by"] == "boxes" else "cosine"
    worst = ", ".join(f"{image['image']} ({image[key]:.3f})" for image in result["worst"][:3])
    lines = [f"{heading.format_map(result)}; regions paired by their {result['matched_by']}"]
    lines += [line.format(result[key]) for key, line in _COMPARISON_LINES.items() if result[key] is not None]
    if result["cosine"] is None:
        lines.append("Feature cosine            none: the dimensions differ")
    return "\n".join([*lines, f"Least similar             {worst}"])

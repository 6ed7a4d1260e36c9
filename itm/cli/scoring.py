"""`itm score` and `itm label`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import PATH, json_option, main, print_result, with_column_options, with_compute_options
from itm.views import scores

out_option = click.option("--out", type=PATH, metavar="F.csv", help="Write the rows here, and print only a summary.")
weights_option = click.option(
    "--weights", metavar="NAME_OR_PATH", help="The model that indexes a directory.  [default: SigLIP 2]"
)


@main.command()
@click.argument("model")
@click.argument("pairs", type=PATH)
@click.option("--photos", type=PATH, metavar="DIR", help="The images that PAIRS names.  [default: its directory]")
@click.option("--store", type=PATH, help="The store of cached features.  [default: the model's own]")
@weights_option
@out_option
@click.option("--grade-column", metavar="NAME", help="A column of human ratings, for Kendall's tau-c.")
@click.option("--box-column", metavar="NAME", help="A column or path of x, y, width and height to crop to, or 'none'.")
@with_column_options
@with_compute_options
@json_option
def score(as_json: bool, box_column: str | None, **options: Any) -> None:
    """Score each row of PAIRS, a table of images and captions.

    Negative captions or labels give an accuracy. Rows of two images and two captions give Winoground's scores.
    """
    if box_column:
        options["columns"] = {**(options["columns"] or {}), "box": box_column}
    table = pipeline.score(**options)
    rows = "" if as_json or options["out"] else f"{scores.format_scored_rows(table)}\n\n"
    print_result(scores.to_json_dict(table), as_json, lambda result: rows + scores.format_score_summary(result))


@main.command()
@click.argument("model", metavar="MODEL|IMAGE_DIRECTORY")
@click.argument("labels", type=PATH, metavar="LABELS.txt")
@click.option("--store", type=PATH, help="The store or image directory to label.  [default: the model's own]")
@click.option("--in", "within", multiple=True, metavar="GLOB", help="Only these images or directories. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Skip these images or directories. Repeatable.")
@weights_option
@out_option
@with_compute_options
@json_option
def label(as_json: bool, **options: Any) -> None:
    """Assign each image the best of the classes in LABELS.txt, which has one class per line."""
    rows = pipeline.label(**options).to_dict("records")
    print_result(rows, as_json, scores.format_label_counts if options["out"] else scores.format_labels)

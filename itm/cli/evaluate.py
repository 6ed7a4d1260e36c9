"""`itm evaluate`."""

from pathlib import Path
from typing import Any

import click

from itm import pipeline
from itm.cli.common import (
    PATH,
    allow_missing_option,
    image_directory_option,
    is_main_process,
    json_option,
    main,
    print_result,
    with_compute_options,
)
from itm.files.outputs import check_output_file
from itm.views import recall_tables


@main.command()
@click.argument("runs", type=PATH, nargs=-1, required=True, metavar="MODEL...")
@click.option("--store", type=PATH, help="The store to evaluate on.  [default: that of the first model]")
@click.option("--split", default="test", help="A split's name, or 'all'.")
@click.option("--folds", type=click.IntRange(1), default=1, metavar="N", help="Average over N folds; 5 is COCO 1K.")
@click.option("--shortlist", type=click.IntRange(1), metavar="K", help="Score only each query's K best candidates.")
@click.option("--benchmark", type=click.Choice(["eccv"]), help="Add ECCV Caption and CxC, on COCO's 5K test split.")
@click.option("--each", is_flag=True, help="Compare methods over their seeds. NAME=MODEL names a row.")
@click.option("--save-scores", type=PATH, metavar="F.npz", help="Write the score matrix.")
@click.option(
    "--report", type=PATH, metavar="F.html", help="Write a page with intervals, curves and the worst queries."
)
@image_directory_option
@click.option("--table", type=click.Choice(["text", "markdown", "latex"]), default="text", help="The format.")
@allow_missing_option
@with_compute_options
@json_option
def evaluate(as_json: bool, each: bool, table: str, report: Path | None, photos: Path | None, **options: Any) -> None:
    """Measure the recall of a run, a dual encoder's store or an .npz file of scores.

    Several models form an ensemble, which averages their scores, unless --each is given.
    """
    scores_file = options.pop("save_scores")
    if each and scores_file:
        raise click.UsageError("--save-scores writes one matrix, so it cannot be combined with --each.")
    if report and scores_file and report.resolve() == scores_file.resolve():
        raise click.UsageError(f"--report and --save-scores both name {report}. Give them different paths.")
    if report:
        from itm.pipeline.evaluation import resolve_row_names

        check_output_file(report, [scores_file, *(path for _, path in resolve_row_names(options["runs"]))])
    html_report = None
    if report and is_main_process():
        from itm.views.report import Report

        html_report = Report(photos)
    if each:
        result = pipeline.compare(**options, callback=html_report.add_evaluation if html_report else None)
    else:
        evaluation = pipeline.evaluate(**options, save_scores=scores_file)
        result = evaluation.summary
    print_result(result, as_json, lambda summary: recall_tables.format_evaluation(summary, table))
    if report and html_report:
        if not each:
            html_report.add_evaluation(evaluation)
        html_report.write(result, report)

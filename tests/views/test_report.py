import base64
import html
import re
import shlex
import shutil

import numpy as np
import pytest

from itm import pipeline
from itm.evaluation.tables import table
from itm.views import charts, results, samples
from itm.views.report import Report
from tests.search.cases import train_on_imported_features
from tests.tiny import SMALL_MODEL_FLAGS


def render_report(evaluation, tmp_path, image_directory=None):
    html_report = Report(image_directory)
    html_report.add_evaluation(evaluation)
    html_report.write(evaluation.summary, tmp_path / "report.html")
    return (tmp_path / "report.html").read_text("utf-8")


def test_report_contains_metrics_and_worst_queries_and_embeds_all_images(train_run, tmp_path):
    evaluation = pipeline.evaluate(train_run("sgraf", "paper", "bigru"), split="all")
    page, split, scores = render_report(evaluation, tmp_path), evaluation.split, evaluation.scores
    image_indices, (low, high) = split.caption_image_indices, evaluation.summary["intervals"]["rsum"]
    caption_ranks = (scores >= scores[image_indices, range(len(image_indices))]).sum(0)
    assert f"{evaluation.summary['rsum']:.1f}<small>{low:.1f}–{high:.1f}" in page
    assert re.findall(r'<th scope="row">(\w+)', page) == ["sgr", "saf", "sgraf"] * 2
    worst_column = int(caption_ranks.argmax())
    first_section = page.split('<section class="query">')[1]
    assert f"rank {caption_ranks[worst_column]}<" in first_section and split.captions[worst_column] in first_section
    assert re.findall('alt="(.*?)"', first_section)[:2] == [
        split.images[n] for n in (image_indices[worst_column], scores[:, worst_column].argmax())
    ]
    sources = [source.partition(";")[0] for source in re.findall('(?:src|href)="(.*?)"', page)]
    assert set(sources) == {"data:image/jpeg", "data:image/svg+xml"} and sources.count("data:image/svg+xml") == 4


def test_report_ranks_queries_within_their_fold(train_run, tmp_path):
    page = render_report(pipeline.evaluate(train_run(), split="all", folds=5), tmp_path)
    assert "mean of 5 folds" in page
    assert 1 < max(map(int, re.findall(r"rank (\d+)</span><q>", page))) <= 6


@pytest.mark.parametrize("flags", [[], ["--each"]])
def test_report_of_folds_and_several_runs_fits_a_phone_screen(browser, run_cli_json, train_run, tmp_path, flags):
    runs, path = [train_run("sgraf"), train_run()], tmp_path / "report.html"
    result = run_cli_json("evaluate", *runs, *flags, "--split", "all", "--folds", 2, "--report", path)
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto(path.as_uri())
    cells = page.locator("tbody td").evaluate_all(
        "all => all.map(e => [e.firstChild.data, e.getBoundingClientRect().right, e.scrollWidth - e.clientWidth])"
    )
    assert sorted(text for text, *_ in cells) == sorted(f"{value:.1f}" for value in table(result).to_numpy().flat)
    assert all(right_edge <= 390 and overflow <= 0 for _, right_edge, overflow in cells)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    rendered_charts = page.locator(".charts img").evaluate_all("all => all.filter(e => e.naturalWidth).map(e => e.alt)")
    assert len(rendered_charts) == (8 if flags else 4) and (
        "Recalls and their intervals: Image to text" in rendered_charts
    ) == bool(flags)
    page.close()


def test_report_of_two_seeds_fits_a_phone_screen_and_lists_the_worst_queries_of_each(
    browser, run_cli_json, tiny_dataset, tmp_path
):
    runs, path = (
        [tmp_path / f"a-run-directory-with-a-long-name-and-seed-{seed}" for seed in (0, 1)],
        tmp_path / "r.html",
    )
    for seed, run in enumerate(runs):
        run_cli_json(
            "train",
            tiny_dataset.store,
            "--out",
            run,
            "--model",
            "saf",
            "--recipe",
            "paper",
            "--seed",
            seed,
            *SMALL_MODEL_FLAGS,
        )
    result = run_cli_json("evaluate", *runs, "--each", "--report", path)
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto(path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("tbody td").evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")
    [seeds] = result["seeds"]
    assert page.locator("tbody td").last.inner_text() == f"{seeds['mean']['rsum']:.1f}\n± {seeds['std']['rsum']:.1f}"
    for run in runs:
        assert page.get_by_alt_text(f"Ranks of {run}").count() == 2
        single_report = render_report(pipeline.evaluate(run), tmp_path)
        worst_query = page.locator(f"h2:text-is('Worst queries of {run}: text to image') + section h3")
        assert worst_query.inner_html() == re.findall("<h3>(.*?)</h3>", single_report)[0]
    page.close()


def test_report_escapes_names_and_captions(served_run, html_injection, tmp_path):
    page = render_report(
        pipeline.evaluate(served_run, split="extra"), tmp_path
    )  # Its two images tie, so both are listed.
    assert all(html.escape(text) in page and text not in page for text in html_injection)


def test_report_omits_only_thumbnails_when_images_are_missing(tiny_dataset, run_cli_json, tmp_path):
    evaluation = pipeline.evaluate(train_on_imported_features(tiny_dataset, run_cli_json))
    page = render_report(evaluation, tmp_path)
    assert "--photos DIR" in page and "image/jpeg" not in page
    assert "image/jpeg" in render_report(evaluation, tmp_path, tiny_dataset.image_directory)


def test_chart_axes_end_at_the_maximum_of_their_metric(browser):
    result = {"i2t": {"r1": 60, "r5": 99, "r10": 100}}
    result["intervals"] = {"i2t": {"r1": [20, 80], "r5": [95, 100], "r10": [100, 100]}}
    perfect = {"i2t": dict.fromkeys(result["i2t"], 100), "intervals": {"i2t": dict.fromkeys(result["i2t"], (100, 100))}}
    rendered_charts = [(100, charts.draw_recalls({"run": metrics}, "i2t", "Recalls")) for metrics in (result, perfect)]
    rendered_charts += [
        (100, charts.draw_rank_histogram(np.ones(9), "Ranks")),
        (600, charts.draw_curves({"run": [(1, 600), (2, 600)]}, "", 600)),
    ]
    page = browser.new_page()
    for max_value, svg in rendered_charts:
        page.goto(f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}")
        ticks = page.locator("[id^=ytick]").evaluate_all(
            "all => all.map(e => [+e.textContent, e.querySelector('use').getBoundingClientRect().y])"
        )
        top = page.locator("#axes_1 > g").first.evaluate("e => e.getBoundingClientRect().y")
        assert max(ticks) == pytest.approx([max_value, top], abs=1)
    page.close()


def test_report_omits_the_name_and_curves_of_an_inactive_head(color_scenes, tmp_path):
    run = color_scenes.train_with_head()
    with_head = render_report(pipeline.evaluate(run, split="val"), tmp_path)
    assert "<h1>dmrsn on val" in with_head and "<h2>Training" in with_head and "Keyword mAP" in with_head
    for evaluation in (
        pipeline.evaluate(run, split="val", settings={"head_weight": 0}),
        pipeline.evaluate(color_scenes.store, split="val"),
    ):
        page = render_report(evaluation, tmp_path)
        assert "dmrsn" not in re.sub('src=".*?"', "", page) and "<h2>Training" not in page


def test_report_shows_accuracy_for_classes(color_scenes, run_cli_json, tmp_path):
    store = shutil.copytree(color_scenes.store / "images", tmp_path / "store/images").parent
    run_cli_json("extract-text", color_scenes.image_directory, "--out", store, "--from-folders")
    evaluation = pipeline.evaluate(store, split="all")
    page = render_report(evaluation, tmp_path)
    assert f"accuracy {evaluation.summary['accuracy']:.1f} %</h1>" in page and page.count(">accuracy</th>") == 1


def test_rank_histogram_counts_each_rank_once():
    assert charts.compute_rank_histogram(np.array([1, 1, 3, 10])) == {"1": 50, "2": 0, "3–5": 25, "6–10": 25}
    assert sum(charts.compute_rank_histogram(np.arange(1, 900)).values()) == pytest.approx(100)


def test_demo_samples_match_the_output_of_their_commands(train_run, run_cli, tmp_path):
    evaluation = pipeline.evaluate(train_run())
    command, *lines, _ = samples.run_sample_search(evaluation).splitlines()
    assert run_cli(*shlex.split(command)[1:]).stdout.splitlines() == lines
    command = samples.draw_sample_explanation(evaluation, tmp_path / "why.png").splitlines()[0]
    image_bytes = (tmp_path / "why.png").read_bytes()
    assert run_cli(*shlex.split(command)[1:]).exit_code == 0 and (tmp_path / "why.png").read_bytes() == image_bytes


def test_printable_escapes_terminal_control_sequences():
    assert results.escape_control_characters("a\x1b[2J\nstar é") == r"a\x1b[2J star é"

import numpy as np
import pytest

from tests.convert.sources import format_tsv_row, make_boxes, make_features, write_lines, write_scan_split


@pytest.fixture
def import_rows(tmp_path, run_cli_json):
    def write_and_import(name, *rows):
        write_lines(tmp_path / f"{name}.tsv", rows)
        run_cli_json("import", "features", tmp_path / f"{name}.tsv", "--out", tmp_path / name)
        return tmp_path / name

    return write_and_import


def test_compare_ignores_region_order_scale_and_name_format(import_rows, run_cli_json):
    values, boxes = make_features(1)[0], make_boxes(1)[0]
    first = import_rows(
        "a", format_tsv_row("COCO_val2014_000000000042.jpg", values, boxes), format_tsv_row("other", values)
    )
    result = run_cli_json(
        "compare", first, import_rows("b", format_tsv_row(42, 2 * values[::-1], 2 * boxes[::-1], size=(400, 200)))
    )
    assert [result[key] for key in ("images", "only_first", "only_second", "other_size")] == [1, 1, 0, 1]
    assert [result[key] for key in ("iou", "iou_90", "cosine")] == pytest.approx([1, 1, 1])


def test_compare_metrics_match_known_values(import_rows, run_cli_json, run_cli):
    first = import_rows(
        "a", format_tsv_row("x", np.float32([[1, 0], [0, 1]]), np.float32([[0, 0, 10, 10], [50, 50, 60, 60]]))
    )
    second = import_rows(
        "b", format_tsv_row("x", np.float32([[1, 0], [3, 4]]), np.float32([[50, 50, 60, 52], [0, 0, 10, 8]]))
    )
    result = run_cli_json("compare", first, second)
    expected = {"iou": 0.5, "iou_50": 0.5, "iou_90": 0, "cosine": 0.3, "cosine_50": 0.6, "cosine_any": 0.6}
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert "Least similar             x (0.500)" in run_cli("compare", first, second).stdout


def test_compare_omits_metrics_that_one_store_cannot_provide(
    import_rows, run_cli_json, run_cli_expecting_error, tmp_path
):
    first, low_dimensional = (
        import_rows("a", format_tsv_row(7, make_features(1)[0])),
        import_rows("b", format_tsv_row(7, make_features(1, width=4)[0])),
    )
    boxless = tmp_path / "boxless"
    run_cli_json(
        "import",
        "features",
        write_scan_split(tmp_path / "scan", "test", make_features(1)[:, ::-1], ids=[7]),
        "--out",
        boxless,
    )
    by_features, by_boxes = run_cli_json("compare", first, boxless), run_cli_json("compare", first, low_dimensional)
    assert (by_features["iou"], by_features["cosine"]) == (None, pytest.approx(1))
    assert (by_boxes["iou"], by_boxes["cosine"]) == (1, None)
    assert "nothing can be compared" in run_cli_expecting_error("compare", low_dimensional, boxless)
    assert "in common" in run_cli_expecting_error(
        "compare", first, import_rows("c", format_tsv_row(8, make_features(1)[0]))
    )


def test_compare_matches_an_extraction_with_real_caffe_features(
    test_data_directory, tiny_dataset, import_features, run_cli_json, store, tmp_path
):
    directory = test_data_directory / "formats/bottom-up-tsv"
    import_features(directory / "train2014_obj36.tsv")
    run_cli_json(*tiny_dataset.build_image_command(directory / "images", tmp_path / "grid"))
    result = run_cli_json("compare", tmp_path / "grid", store)
    assert (result["images"], result["other_size"]) == (10, 0) and 0.1 < result["iou"] < 0.5

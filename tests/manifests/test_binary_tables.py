"""Workbooks and Parquet files."""

import io
import zipfile
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

import openpyxl
import pyarrow
import pyarrow.parquet

from itm.errors import ItmError
from itm.manifests import limits, read_pairs


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def save_workbook(book):
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def build_parquet(store_schema=True, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO(), store_schema=store_schema)
    return buffer.getvalue()


def test_sheet_cells_are_read_as_displayed(read_caption_pairs):
    book = build_workbook(
        Pets=[["Our pets"], [], [None, "ID", "Caption"], [None, 7, "None"], [], [None, 8.0, "A\ncat"]]
    )
    book["Pets"]["B4"].number_format = "000"
    assert read_caption_pairs(save_workbook(book)) == [("007", "None"), ("8", "A cat")]


def test_sheet_names_set_the_split(read_content):
    header = ["image", "caption"]
    book = build_workbook(About=[["Pets"]], Train=[header, ["a.jpg", "A dog"]], Dev=[header, ["b.jpg", "A cat"]])
    book.copy_worksheet(book["Dev"]).sheet_state = "hidden"
    manifest = read_content(save_workbook(book))
    assert (manifest.images, manifest.splits) == (["a.jpg", "b.jpg"], ["train", "val"])
    assert manifest.notes[0].endswith("not read: About, Dev Copy.")


def test_invalid_workbooks_raise(read_error):
    content = save_workbook(build_workbook(S=[["image", "caption"], [], ["a.jpg"]]))
    assert "sheet 'S' row 3: 'a.jpg' has an empty caption" in read_error(content)
    assert "corrupt" in read_error(content[:-100])
    assert "contains no captions" in read_error(save_workbook(build_workbook(S=[])))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("captions.csv", "image,caption")
    assert "Unpack it" in read_error(buffer.getvalue())


def test_workbook_size_is_checked_before_unpacking(read_error, monkeypatch):
    content = save_workbook(
        build_workbook(S=[["image", "caption"]] + [["a.jpg", f"{n}" + "a" * 10_000] for n in range(20)])
    )
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    assert len(content) < limits.MAX_FILE_BYTES
    assert "the workbook unpacks to" in read_error(content)


def test_parquet_image_bytes_are_not_loaded(read_content, monkeypatch):
    image_names = [{"bytes": b"\xff" * 200_000, "path": name} for name in ("a.jpg", "b.jpg")]
    content = build_parquet(
        image=image_names, caption=[["A dog", "None"], ["A cat"]], split=["train", "validation"], n=[1, 2]
    )
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    manifest = read_content(content)
    assert manifest.images == ["a.jpg", "a.jpg", "b.jpg"]
    assert manifest.captions == ["A dog", "None", "A cat"]
    assert manifest.splits == ["train", "train", "val"]


def test_parquet_numeric_ids_and_flags_are_supported(read_caption_pairs):
    assert read_caption_pairs(build_parquet(nr=[7.0], satz=["Ein Hund"]), image="nr", caption="2") == [
        ("7", "Ein Hund")
    ]


def test_invalid_parquet_raises(read_error):
    content = build_parquet(image=["a.jpg", "b.jpg"], text=["A dog", None])
    assert "row 2: 'b.jpg' has an empty caption" in read_error(content)
    assert "corrupt or truncated" in read_error(content[:-20])
    assert "no image column among 'x', 'y'" in read_error(build_parquet(x=[1], y=[2]))
    assert "inside the table" in read_error(build_parquet(image=[b"\xff"], text=["A dog"]))


def test_parquet_decompression_bomb_raises(read_error):
    repeats = pyarrow.DictionaryArray.from_arrays([0] * 30_000, ["a" * 100_000])
    table = pyarrow.table({"image": repeats, "text": repeats})
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), store_schema=False, write_statistics=False)
    assert len(buffer.getvalue()) < 100_000
    assert "unpacks to over the limit" in read_error(buffer.getvalue())


def test_parquet_value_count_is_limited(read_error, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PARQUET_COLUMN_VALUES", 10)
    assert "11 values" in read_error(build_parquet(image=["a.jpg"], text=[["A dog"] * 11]))


def test_corrupt_parquet_footer_never_aborts_the_process(read_content):
    content = build_parquet(image=["a.jpg"], text=[["A dog"]], store_schema=False)
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    intact = 0
    for index in range(footer, len(content)):
        with suppress(ItmError):
            intact += read_content(content[:index] + b"\0" + content[index + 1 :]).captions == ["A dog"]
    assert 0 < intact < len(content) - footer


def test_legend_sheet_is_skipped_and_reported(read_content):
    legend = [["name", "description"], ["caption", "what the photo shows"]]
    manifest = read_content(
        save_workbook(build_workbook(photos=[["image", "caption"], ["a.jpg", "a dog"]], legend=legend))
    )
    assert manifest.captions == ["a dog"] and any("legend" in note for note in manifest.notes)


def test_parquet_columns_are_inferred_by_value_and_path(read_content):
    content = build_parquet(
        id=[1, 2, 3],
        datei=["c.jpg", "a.jpg", "b.jpg"],
        teil=["train", "test", "test"],
        is_rejected=[False, False, True],
        answers=[[{"en": "A dog", "de": "Ein Hund", "score": 0.5}]] * 3,
        vector=[[0.5, 0.25]] * 3,
        taken=pyarrow.array([2**62] * 3, pyarrow.timestamp("us")),
        exif=pyarrow.array([[("lens", b"\xff")]] * 3, pyarrow.map_(pyarrow.string(), pyarrow.binary())),
    )
    manifest = read_content(content, caption="answers[].de")
    assert (manifest.images, manifest.splits) == (["c.jpg", "a.jpg"], ["train", "test"])
    assert manifest.captions == ["Ein Hund"] * 2


def test_read_pairs_keeps_parquet_dates_and_decimals(write_file):
    cells = {"image": "a.jpg", "text": "A dog", "taken": datetime(2024, 5, 6, 7), "price": Decimal("1.50")}
    path = write_file(build_parquet(**{name: [value] for name, value in cells.items()}))
    assert read_pairs(path).rows[0].cells == cells

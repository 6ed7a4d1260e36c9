import csv
import io
import stat
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from itm.errors import ItmError
from itm.manifests import read_pairs
from itm.manifests.formula_escaping import escape_formulas, unescape_formulas
from itm.pipeline.csv_output import check_csv_path, write_csv

OLD_TABLE, NEW_TABLE = (pd.DataFrame({"image": ["a.png"], "caption": [caption]}) for caption in ("old", "new"))


@pytest.fixture
def output_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "out.csv"


@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_write_csv_preserves_a_file_written_after_the_check(output_path, has_earlier_output):
    if has_earlier_output:
        write_csv(output_path, OLD_TABLE)
    check_csv_path(output_path, [])
    output_path.write_text("user data")
    output_path.chmod(0o600)
    with pytest.raises(ItmError, match="created or edited") as caught:
        write_csv(output_path, NEW_TABLE)
    [fallback_path] = output_path.parent.glob("out.*.csv")
    assert output_path.read_text() == "user data" and str(fallback_path) in str(caught.value)
    assert pd.read_csv(fallback_path).equals(NEW_TABLE) and stat.S_IMODE(fallback_path.stat().st_mode) == 0o600


def test_write_csv_preserves_the_mode_and_follows_a_symlink(output_path):
    write_csv(output_path, OLD_TABLE)
    output_path.chmod(0o600)
    (link := output_path.with_name("link.csv")).symlink_to(output_path)
    write_csv(link, NEW_TABLE)
    assert link.is_symlink() and pd.read_csv(output_path).equals(NEW_TABLE)
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


@pytest.mark.parametrize("completed_rename_count", [0, 1, 2])
def test_write_csv_can_be_repeated_after_an_interrupt_at_any_rename(output_path, monkeypatch, completed_rename_count):
    write_csv(output_path, OLD_TABLE)
    replace, targets = Path.replace, []

    def replace_or_interrupt(source, target):
        if len(targets) < completed_rename_count:
            targets.append(replace(source, target))
        if len(targets) == completed_rename_count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        write_csv(output_path, NEW_TABLE)
    check_csv_path(output_path, [])
    write_csv(output_path, NEW_TABLE)
    assert pd.read_csv(output_path).equals(NEW_TABLE)


@pytest.mark.parametrize("caption", ["=2+5", "a;=2+5", "a\t@x", 'a;"=2+5"', "a; +1+1;", "'=2+5", "-ish"])
def test_write_csv_leaves_no_formula_under_any_separator(output_path, caption):
    write_csv(output_path, pd.DataFrame({"image": ["a.png"], "caption": [caption]}))
    for separator in ",;\t":
        cells = [
            get_cell_box
            for row in csv.reader(io.StringIO(output_path.read_text()), delimiter=separator)
            for get_cell_box in row
        ]
        assert not any(get_cell_box.lstrip('" ').startswith(tuple("=+-@")) for get_cell_box in cells)
    assert read_pairs(output_path).rows[0].captions == [caption]


def test_write_csv_quotes_a_cell_that_contains_a_semicolon(output_path):
    write_csv(output_path, pd.DataFrame({"caption": ["a;b"], "score": [-0.5]}))
    assert output_path.read_text().splitlines() == ["caption,score", '"a;b",-0.5']


@given(st.text("a5=-'\" ;\t\n", max_size=8))
def test_unescape_formulas_inverts_escape_formulas(text):
    assert unescape_formulas(escape_formulas(text)) == text

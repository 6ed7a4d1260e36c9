import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from itm.errors import ItmError
from itm.manifests import read_manifest


def test_dataframe_is_read_like_a_file(read_content):
    frame = pd.DataFrame(
        {
            "image": [Path("a.jpg"), "b.jpg"],
            "captions": [np.array(["A dog", "None"]), ("A cat",)],
            "part": pd.Categorical(["train", "dev"]),
            "pet": pd.array([7, None], "Int64"),
        }
    )
    before = frame.copy()
    for variant in (
        frame,
        frame.set_index("image"),
        frame.set_index("image").rename_axis(None),
        frame.set_axis([5, 5]),
    ):
        manifest = read_manifest(variant, columns={"group": "pet"})
        assert (manifest.images, manifest.captions) == (["a.jpg", "a.jpg", "b.jpg"], ["A dog", "None", "A cat"])
        assert (manifest.splits, manifest.groups) == (["train", "train", "val"], ["7", "7", ""])
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, [pd.NA]])
def test_missing_caption_error_names_the_row(missing):
    with pytest.raises(ItmError, match=r"DataFrame, iloc\[1\]: '8' has an empty caption"):
        read_manifest(pd.DataFrame({"id": [7.0, 8.0], "text": ["A dog", missing]}))


def test_unsupported_source_type_raises():
    with pytest.raises(TypeError, match="not from a list"):
        read_manifest([("a.jpg", "A dog")])


def test_reading_a_file_does_not_import_pandas(write_file):
    code = "import sys, itm.manifests as m; m.read_manifest(sys.argv[1]); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, write_file("a.jpg,A dog")], check=False).returncode == 0

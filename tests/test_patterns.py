"""The parser of `--in` and `--exclude`, on a directory listing."""

import pytest

from itm.extract.image_listing import ImageListing
from itm.patterns import PatternError, compile_patterns, parse_patterns

NAMES = ["a.jpg", "private/a.jpg", "private2/a.png", "2021/private/b.jpg", "2021/c.png", "[old] \u00e9t\u00e9/d.jpg"]
LIBRARY = ["2021/Family Album/1.JPG", "2021/beach.jpg", "Rome, 2021/2.jpg", "private/3.jpg", "work/scan.tiff"]


@pytest.mark.parametrize(
    ("patterns", "expected_indices"),
    [
        ([], []),
        ("", []),
        ("private", [1, 3]),
        (["private/"], [1, 3]),
        (["./private"], [1]),
        (["2021/private", "a.jpg"], [0, 1, 3]),
        (["./a.jpg"], [0]),
        (["*.png"], [2, 4]),
        (["priv*"], [1, 2, 3]),
        (["**/private/**"], [1, 3]),
        (["202[01]/*.png"], [4]),
        (["[old] e\u0301te\u0301"], [5]),
        (["Private"], []),
    ],
)
def test_pattern_matches_a_name_or_a_directory_above_it(patterns, expected_indices):
    matches = compile_patterns(parse_patterns(patterns))
    assert list(filter(matches, NAMES)) == [NAMES[index] for index in expected_indices]


@pytest.fixture
def list_excluded(tmp_path, monkeypatch):
    """Return the names in `LIBRARY` that a pattern excludes. `link` is a link to the image directory `photos`."""
    for name in LIBRARY:
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).touch()
    (tmp_path / "link").symlink_to("photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def list_names(pattern, directory="photos"):
        listing = ImageListing(tmp_path / directory, pattern.replace("ROOT", str(tmp_path)))
        assert listing.list_again().files == listing.files
        return [name for name in LIBRARY if name not in listing.files]

    return list_names


@pytest.mark.parametrize("directory", ["photos", "link"])
@pytest.mark.parametrize(
    "pattern",
    [
        *("photos/private", "./photos/private/", "link/private", "ROOT/photos/private", "~/link/private/*"),
        *(
            "photos//private",
            "photos/work/../private",
            "photos\\private",
            "/private",
            "Private",
            " private ",
            "'private'",
        ),
    ],
)
def test_every_spelling_of_a_directory_excludes_it(list_excluded, pattern, directory):
    assert list_excluded(pattern, directory) == ["private/3.jpg"]


@pytest.mark.parametrize(
    ("pattern", "expected_indices"),
    [
        ("private,work", [3, 4]),
        ("Private; /work", [3, 4]),
        ("private work", [3, 4]),
        ("{private,work}", [3, 4]),
        ("Rome, 2021", [2]),
        ("*.jpg", [0, 1, 2, 3]),
        ("ROOT/photos", [0, 1, 2, 3, 4]),
    ],
)
def test_list_is_split_unless_it_matches_as_written(list_excluded, pattern, expected_indices):
    assert list_excluded(pattern) == [LIBRARY[index] for index in expected_indices]


@pytest.mark.parametrize(
    ("pattern", "similar_name"),
    [
        *((pattern, "private") for pattern in ("privat", "pirvate", "privaté", "work, privat", "/mnt/nas/private")),
        *((pattern, "2021/Family Album") for pattern in ("family", "family_album", "/Family Album", "2021/family")),
        *((pattern, "2021/beach.jpg") for pattern in ("beach", "beach.png", "baech.jpg", "./beach.jpg")),
        *((pattern, "work/scan.tiff") for pattern in ("*.tif", ".tiff", "tiff", "pictures/work/*.tiff")),
    ],
)
def test_near_miss_raises_an_error_that_names_it(list_excluded, pattern, similar_name):
    with pytest.raises(PatternError, match=f"resembles '{similar_name}'"):
        list_excluded(pattern)


@pytest.mark.parametrize("pattern", ["2020", "drafts", "4.jpg", "2020/beach.jpg", "*.gif", "raw/*.tiff", "a/\0"])
def test_pattern_that_resembles_nothing_is_only_logged(list_excluded, pattern, caplog, monkeypatch):
    monkeypatch.setattr("itm.patterns.log.handlers", [caplog.handler])
    assert list_excluded(pattern) == [] and "matches no image" in caplog.text

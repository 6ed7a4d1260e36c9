"""No spelling of an exclusion exposes the excluded images or their captions."""

import shutil

import pytest

from itm import ItmError, load, pipeline
from itm.store.dataset import Dataset


def get_directories(hits):
    return {hit["image"].partition("/")[0] for hit in hits}


@pytest.mark.parametrize("kind", ["store", "directory"])
def test_load_and_query_exclude_every_spelling(kind, color_scenes, monkeypatch):
    monkeypatch.chdir(color_scenes.image_directory.parent)
    options = {"run": color_scenes.store} if kind == "store" else {"run": "photos", "weights": color_scenes.weights}
    searcher = load(**options)
    for pattern in (
        "Private",
        "/private",
        "photos/private/",
        color_scenes.image_directory / "private",
        "private, 2020",
    ):
        assert get_directories(searcher.search("red", 99, exclude=pattern)) == {"2021", "2022"}
        assert get_directories(load(**options, exclude=pattern).search("red", 99)) == {"2021", "2022"}
    for search in (lambda: load(**options, exclude="privat"), lambda: searcher.search("red", exclude="privat")):
        with pytest.raises(ItmError, match="'privat' matches no image, but resembles 'private'"):
            search()


def test_near_miss_error_never_names_an_image_outside_the_scope(color_scenes):
    assert len(load(color_scenes.store, exclude="private").search("red", 99, exclude="privat")) == 30


def test_path_pattern_selects_within_one_of_several_sources(color_scenes, tmp_path):
    """Both sources have images of the same names, so the store prefixes those with the source's directory."""
    for source, subdirectory in (("cam1", "2021"), ("cam2", "2022")):
        shutil.copytree(color_scenes.image_directory / subdirectory, tmp_path / source / "album")
        (tmp_path / source / "album/red-blue.png").rename(tmp_path / source / f"album/only-{source}.png")
        pipeline.extract_images(tmp_path / source, tmp_path / "store", detector="siglip", weights=color_scenes.weights)
    expected = {name for name in Dataset(tmp_path / "store").images.names if "cam2" in name}
    assert len(expected) == 15
    for pattern in ("cam1", "cam1/album", tmp_path / "cam1", tmp_path / "cam1/album"):
        assert set(load(tmp_path / "store", exclude=pattern).images) == expected
    assert set(load(tmp_path / "store", within=tmp_path / "cam2").images) == expected


def test_extraction_excludes_images_that_an_enclosing_source_added(color_scenes, run_cli_json, tmp_path):
    store = shutil.copytree(color_scenes.store / "images", tmp_path / "store/images").parent
    run_cli_json(
        "extract-images",
        color_scenes.image_directory / "2021",
        "--out",
        store,
        "--exclude",
        color_scenes.image_directory / "2021/red-blue.png",
    )
    names = Dataset(store).images.names
    assert len(names) == 44 and {"2021/red-blue.png", "red-blue.png"}.isdisjoint(names)


@pytest.mark.parametrize("excluded_by", ["extraction", "load", "query"])
def test_captions_of_excluded_images_are_hidden_when_named_without_directory(color_scenes, tmp_path, excluded_by):
    files = {"public/a.png": "red-blue", "private/b.png": "red-green", "private/c.png": "green-blue"}
    for name, colors in (files | {"public/c.png": "red-yellow"}).items():  # The name c.png is ambiguous.
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(color_scenes.image_directory / f"2021/{colors}.png", tmp_path / "photos" / name)
    (tmp_path / "captions.csv").write_text("image,caption\na.png,a red square\nb.png,secret red\n")
    exclusions, store = {excluded_by: ["private"]}, tmp_path / "store"
    options = {"detector": "siglip", "weights": color_scenes.weights, "exclude": exclusions.get("extraction", ())}
    pipeline.extract_images(tmp_path / "photos", store, **options)
    if excluded_by != "extraction":
        with (tmp_path / "captions.csv").open("a") as file:
            file.write("c.png,secret green\n")
    pipeline.extract_text(tmp_path / "captions.csv", store, splits=["train"])
    searcher = load(store, exclude=exclusions.get("load", ()))
    hits = searcher.search_captions("public/a.png", 99, exclude=exclusions.get("query", ()))
    assert [hit["caption"] for hit in hits] == ["a red square"]
    assert excluded_by == "query" or searcher.collection.selected_captions == ["a red square"]

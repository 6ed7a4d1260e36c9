import json
from collections import Counter

import pytest

from itm.errors import ItmError
from itm.manifests import match_names, read_manifest


@pytest.mark.parametrize(
    ("file", "images", "captions"),
    [
        ("coco/captions_train2017.json", 80, 400),
        ("coco/captions_val2014.first100.json", 57, 100),
        ("karpathy/dataset_flickr8k.last2.json", 2, 10),
        ("token/results_20130124.token", 3, 15),
        ("token/flickr8kenc.caption.txt", 100, 500),
        ("tables/kaggle-flickr8k-captions.txt", 400, 2_000),
        ("tables/kaggle-flickr30k-results.csv", 2, 6),
        ("tables/kaggle-flickr30k-results-nospace.csv", 1, 5),
        ("tables/hub-flickr30k-annotations.csv", 5, 25),
        ("tables/metadata.jsonl", 480, 480),
    ],
)
def test_real_files_have_the_expected_counts(test_data_directory, file, images, captions):
    manifest = read_manifest(test_data_directory / "formats" / file)
    assert (len(set(manifest.images)), len(manifest.captions)) == (images, captions)


def test_kaggle_row_without_a_separator_is_repaired(test_data_directory):
    manifest = read_manifest(test_data_directory / "formats/tables/kaggle-flickr30k-results.csv")
    assert (manifest.images[-1], manifest.captions[-1]) == ("2199200615.jpg", "A dog runs across the grass .")


def test_lfs_pointer_raises(test_data_directory):
    with pytest.raises(ItmError, match="large-file pointer"):
        read_manifest(test_data_directory / "formats/tables/pointer-not-data.csv")


def test_flickr8k_splits_and_captions_match_the_release(test_data_directory):
    directory = test_data_directory / "flickr8k"
    lists = [f"{name}={directory}/Flickr_8k.{name}Images.txt" for name in ("train", "dev", "test")]
    manifest = read_manifest(directory / "Flickr8k.token.txt", lists)
    assert Counter(manifest.splits) == {"train": 30_000, "val": 5_000, "test": 5_000, "": 5}
    result = match_names(manifest.images, (image_name.name for image_name in (directory / "images").iterdir()))
    assert set(manifest.images) - set(result) == {"2258277193_586949ec62.jpg.1"}
    kaggle = read_manifest(test_data_directory / "formats/tables/kaggle-flickr8k-captions.txt")
    from_kaggle = {pair for pair in zip(kaggle.images, kaggle.captions, strict=True) if pair[0] in result}
    assert len(from_kaggle) > 1_900
    assert from_kaggle <= set(zip(manifest.images, manifest.captions, strict=True))


def test_other_datasets_have_the_expected_counts(test_data_directory):
    directory = test_data_directory / "formats/other-data-sets"
    people = read_manifest(directory / "cuhk-pedes/test_reid.json", columns={"group": "id"})
    assert (len(set(people.groups)), len(set(people.images)), len(people.captions)) == (66, 200, 400)
    assert len(read_manifest(directory / "vizwiz/val.excerpt.json").captions) == 7
    for image_names in (None, [f"{number}.jpg" for number in range(300)]):
        assert read_manifest(directory / "fashion/images.csv", photos=image_names).images == [
            str(n) for n in range(300)
        ]
    for captions, names, images, rows in [
        ("rsitmd-precomp/train_caps.txt", "rsitmd-precomp/train_filename.txt", 200, 1_000),
        ("rsitmd-precomp/test_caps.txt", "rsitmd-precomp/test_filename.txt", 452, 2_260),
        ("multi30k/val.de", "multi30k/val.txt", 1_014, 1_014),
    ]:
        manifest = read_manifest(directory / captions, names=directory / names)
        assert (len(set(manifest.images)), len(manifest.captions)) == (images, rows)


@pytest.mark.parametrize(
    "file",
    [
        "batch-replies/replies.jsonl",
        "conversations/chat.json",
        "id-tab-caption/captions.txt",
        "label-studio/export.json",
        "label-studio/export-min.json",
        "rejected-captions/captions.json",
        "row-id-as-photo/export-min.json",
        "split-folders/data",
        "takeout/Album",
        "text-with-image-ids/texts.jsonl",
    ],
)
@pytest.mark.parametrize("has_image_names", [False, True])
def test_cases_are_read_without_flags(test_data_directory, file, has_image_names):
    path = test_data_directory / "cases" / file
    expected = json.loads((path.parent / "expected.json").read_text())["right"]["captions_by_image"]
    manifest = read_manifest(path, photos=expected if has_image_names else None)
    matches = match_names(manifest.images, expected)
    pairs = [(matches[image], caption) for image, caption in zip(manifest.images, manifest.captions, strict=True)]
    assert sorted(pairs) == sorted((image, caption) for image, captions in expected.items() for caption in captions)

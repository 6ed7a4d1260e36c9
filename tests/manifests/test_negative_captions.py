"""A caption that the file marks as negative is never read as a positive."""

import json

import pandas as pd
import pytest

from itm.errors import ItmError
from itm.manifests import read_manifest, read_pairs

WINOGROUND = {"id": 0, "image_0": "ex_0_0", "image_1": "ex_0_1", "caption_0": "A dog bites", "caption_1": "A bit dog"}


def split_by_label(manifest):
    positive, negative = (manifest.images, manifest.captions), (manifest.wrong_images, manifest.wrong_captions)
    return list(zip(*positive, strict=True)), list(zip(*negative, strict=True))


def build_labeled_csv(key, positive, negative):
    return f"image,caption,{key}\na.jpg,A dog,{positive}\na.jpg,A cat,{negative}\n"


@pytest.mark.parametrize(
    "content",
    [
        build_labeled_csv("label", 1, 0),
        build_labeled_csv("Label", "1.0", "-1.0"),
        build_labeled_csv("is_match", "TRUE", "FALSE"),
        build_labeled_csv("verdict", "correct", "wrong"),
        build_labeled_csv("is_foil", "no", "yes"),
        build_labeled_csv("label", "", "0"),
        "image,caption,negative_caption\na.jpg,A dog,A cat\n",
        "image,false_caption,true_caption\na.jpg,A cat,A dog\n",
        "image,caption,hard_negs\na.jpg,A dog,['A cat']\n",
        "image,caption,rejected\na.jpg,A dog,A cat\n",
        "filepath,title,neg_caption,neg_image\na.jpg,A dog,['A cat'],[7]\n",
        '{"0": {"filename": "a.jpg", "caption": "A dog", "negative_caption": "A cat"}}',
        '{"x_1": {"image_file": "a.jpg", "caption": "A dog", "foil": "A cat", "mturk": {"foil": 0, "caption": 3}}}',
        '{"image": "a.jpg", "captions": [{"text": "A dog", "label": 1}, {"text": "A cat", "label": 0}]}',
        '{"true": [{"image": "a.jpg", "text": "A dog"}], "false": [{"image": "a.jpg", "text": "A cat"}]}',
        '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "A dog", '
        '"foil": false}, {"image_id": 1, "caption": "A cat", "foil": true}]}',
    ],
)
def test_negative_caption_layouts_are_recognized(read_content, content):
    manifest = read_content(content)
    assert split_by_label(manifest) == ([("a.jpg", "A dog")], [("a.jpg", "A cat")])
    assert any("negative captions" in note for note in manifest.notes)


def test_flags_select_or_disable_negative_columns(read_content):
    assert read_content(build_labeled_csv("ok", 1, 0), label="ok").wrong_captions == ["A cat"]
    assert read_content("a.jpg,A dog,1\na.jpg,A cat,0\n", label="3").wrong_captions == ["A cat"]
    assert read_content("image,caption,falsch\na.jpg,A dog,A cat\n", wrong="falsch").wrong_captions == ["A cat"]
    assert read_content(build_labeled_csv("label", 1, 0), label="none").captions == ["A dog", "A cat"]
    assert read_content("image,caption,foil\na.jpg,A dog,A cat\n", wrong="none").wrong_captions == []


def test_classes_and_rejections_are_not_negatives(read_content):
    assert (
        read_content(build_labeled_csv("label", 2, 0)).captions
        == read_content(build_labeled_csv("label", "dog", "cat")).captions
        == ["A dog", "A cat"]
    )
    assert read_content("image,caption,label\na.jpg,A dog,1\nb.jpg,A cat,0\n", group="label").captions == [
        "A dog",
        "A cat",
    ]
    assert split_by_label(read_content(build_labeled_csv("is_rejected", 0, 1))) == ([("a.jpg", "A dog")], [])


def test_non_binary_label_raises(read_error):
    assert "line 4: 'label' is 'maybe'" in read_error(build_labeled_csv("label", 1, 0) + "a.jpg,A cow,maybe\n")


def test_paired_row_gives_crossed_negatives(read_content):
    positive = [("ex_0_0", "A dog bites"), ("ex_0_1", "A bit dog")]
    manifest = read_content(json.dumps([WINOGROUND]))
    assert split_by_label(manifest) == (positive, [("ex_0_0", "A bit dog"), ("ex_0_1", "A dog bites")])
    assert manifest.shared == [False, False] and len(set(manifest.splits)) == 1
    assert split_by_label(read_content(json.dumps([WINOGROUND]), wrong="none")) == (positive, [])
    assert split_by_label(read_content(json.dumps([WINOGROUND]), image="image_0")) == (positive[:1], [])
    assert split_by_label(read_content(json.dumps([WINOGROUND]), caption="caption_1")) == (positive[1:], [])
    assert split_by_label(read_content("image_0,image_1,caption_1\na.jpg,b.jpg,A cat\n")) == ([("b.jpg", "A cat")], [])


def test_wide_table_pairs_each_image_with_its_caption(read_content):
    manifest = read_content("image1,caption1,image2,caption2,image3,caption3\na.jpg,A dog,b.jpg,A cat,,\n")
    assert split_by_label(manifest) == ([("a.jpg", "A dog"), ("b.jpg", "A cat")], [])


def test_read_pairs_keeps_every_row_in_order(write_file):
    rows = ["b.jpg,A cat,,1,4", 'a.jpg,A dog,x,0,"2,5"', "b.jpg,A cat,,1,", "c.jpg,,,,1", ",A cow,,1,1"]
    result = read_pairs(write_file("image,caption,rejected,label,stars\n" + "\n".join(rows)), grade_column="stars").rows
    assert [(row.images, row.captions, row.label, row.grade) for row in result] == [
        (["b.jpg"], ["A cat"], True, 4),
        (["a.jpg"], ["A dog"], False, 2.5),
        (["b.jpg"], ["A cat"], True, None),
        (["c.jpg"], [], None, 1),
        ([], ["A cow"], True, 1),
    ]
    with pytest.raises(ItmError, match="line 2: the grade 'good' is not a number"):
        read_pairs(write_file("image,caption,stars\na.jpg,A dog,good"), grade_column="stars")


def test_read_pairs_supports_paired_foil_and_coco_layouts(write_file):
    (row,) = read_pairs(pd.DataFrame([WINOGROUND])).rows
    assert (row.paired, row.images, row.captions) == (True, ["ex_0_0", "ex_0_1"], ["A dog bites", "A bit dog"])
    (row,) = read_pairs(pd.DataFrame([{"image": "a.jpg", "caption": "A dog", "foil": "A cat"}])).rows
    assert (row.paired, row.captions, row.wrong_captions) == (False, ["A dog"], ["A cat"])
    coco = {"images": [{"id": 1}, {"id": 2}], "annotations": [{"image_id": n, "caption": "A dog"} for n in (2, 1)]}
    assert [row.images for row in read_pairs(write_file(json.dumps(coco))).rows] == [["2"], ["1"]]
    assert read_manifest(write_file(json.dumps(coco))).images == ["1", "2"]

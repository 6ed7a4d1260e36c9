"""Token files and tables in text."""

import pytest

from itm.manifests import limits, read_manifest

PAIRS = [("a.jpg", "A dog"), ("b.jpg", "A cat")]


@pytest.mark.parametrize(
    "content",
    [
        "image,caption\na.jpg,A dog\nb.jpg,A cat",
        "\ufeffimage,caption\r\na.jpg,A dog\r\nb.jpg,A cat\r\n",
        "image,caption\ra.jpg,A dog\rb.jpg,A cat\r",
        "sep=;\nFile Name;CAPTION\na.jpg;A dog\nb.jpg;A cat\n",
        "filepath\ttitle\na.jpg\tA dog\nb.jpg\tA cat\n",
        "My photos, 2024\n\nimage | text\na.jpg | A dog\n\nb.jpg | A cat\n",
        'Title,,,\n,,,\n,"caption","image",\n,"A dog","a.jpg",\n,,,\n,"A cat","b.jpg",\n',
        ",id,image,caption\n0,5,a.jpg,A dog\n1,6,b.jpg,A cat\n",
        "path,name,caption\n/old,a.jpg,A dog\n/old,b.jpg,A cat\n",
        "image,caption\na.jpg,A dog\nimage,caption\nb.jpg,A cat\n",
        "a.jpg,A dog\nb.jpg,A cat\n",
        "a.jpg|0|A dog\nb.jpg|0|A cat\n",
        'image,caption\na.jpg," A\r\ndog "\nb.jpg,A cat\n',
        "a.jpg#0\tA dog\n\nb.jpg#0\tA cat\t\n",
        "a.jpg#enc#0 A dog\nb.jpg#enc#0 A cat\n",
        "Our captions\na.jpg#0 A dog\nb.jpg#0 A cat\n",
        "image,caption\na.jpg#0,A dog\nb.jpg#0,A cat\n",
    ],
)
def test_table_variants_give_the_same_pairs(read_caption_pairs, content):
    assert read_caption_pairs(content) == PAIRS


@pytest.mark.parametrize("caption", ["None", "NA", "007", "1.50", "[draft] a dog", "Player #7 runs", "一只狗", "=A1"])
def test_cell_text_is_preserved(read_caption_pairs, caption):
    assert read_caption_pairs(f"id,caption\n007,{caption}\n") == [("007", caption)]
    assert read_caption_pairs(f"a.jpg#0\t{caption}\n") == [("a.jpg", caption)]


def test_number_sign_in_a_caption_is_not_a_token_line(read_caption_pairs):
    assert read_caption_pairs("a.jpg,Player#7 runs\n") == [("a.jpg", "Player#7 runs")]
    assert read_caption_pairs("a.jpg\tPlayer #7 runs\n") == [("a.jpg", "Player #7 runs")]


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("captions", [['"Stop" it says', "A cat", "A cow"], ['"Stop', "A cat", 'A nail of 6"']])
def test_unbalanced_quotes_merge_no_rows(read_content, separator, captions):
    rows = "".join(f"{number}{separator}{caption}\n" for number, caption in enumerate(captions))
    assert read_content(f"image{separator}caption\n{rows}").captions == captions


@pytest.mark.parametrize("separator", ",;|\t")
@pytest.mark.parametrize("header", ["", '"image" ,"caption" \n'])
def test_only_spaces_outside_quotes_are_stripped(read_caption_pairs, separator, header):
    rows = 'a.jpg,"A dog, running" \n"b.jpg"  , "A cat,""Tom"" , asleep"\nc.jpg,A "big"  cow\nd.jpg,"A\n""pig"" too" '
    captions = ["A dog, running", 'A cat,"Tom" , asleep', 'A "big"  cow', 'A "pig" too']
    expected = [
        (f"{name}.jpg", caption.replace(",", separator)) for name, caption in zip("abcd", captions, strict=True)
    ]
    assert read_caption_pairs((header + rows).replace(",", separator)) == expected


def test_csv_quotes_are_removed(read_caption_pairs):
    assert read_caption_pairs('image\tcaption\na.jpg\t"A ""big"" dog"\n') == [("a.jpg", 'A "big" dog')]
    assert read_caption_pairs('a.jpg#0\t"A ""big"" dog"\n') == [("a.jpg", 'A "big" dog')]


@pytest.mark.parametrize("cell", ['"[""A dog"", ""It\'s""]"', '"[\'A dog\', ""It\'s""]"', '"[\'A dog\'\n ""It\'s""]"'])
def test_json_python_and_numpy_lists_are_parsed(read_content, cell):
    assert read_content(f"image,captions\na.jpg,{cell}\n").captions == ["A dog", "It's"]


def test_numbered_caption_columns_are_all_read(read_content):
    manifest = read_content("image,Caption 1,Caption 2,title\na.jpg,A dog,A pup,Rex\nb.jpg,A cat,,Tom\n")
    assert manifest.captions == ["A dog", "A pup", "A cat"]
    assert "not from 'title'" in manifest.notes[0]


def test_directory_column_is_joined_to_the_file_name(read_caption_pairs):
    assert read_caption_pairs("filepath,filename,sentences\nval2014,a.jpg,A dog\n") == [("val2014/a.jpg", "A dog")]


@pytest.mark.parametrize(
    "columns", [{"image": "bild", "caption": "Satz", "split": "Teil"}, {"image": "2", "caption": "1", "split": "3"}]
)
def test_flags_select_columns_by_name_or_number(read_content, columns):
    manifest = read_content("Satz;Bild;Teil\nEin Hund;a.jpg;dev\n", **columns)
    assert (manifest.images, manifest.captions, manifest.splits) == (["a.jpg"], ["Ein Hund"], ["val"])


def test_numeric_flags_work_without_a_header(read_caption_pairs):
    assert read_caption_pairs("7,A dog,me\n8,A cat,you\n", image="1", caption="2") == [("7", "A dog"), ("8", "A cat")]


@pytest.mark.parametrize("row", ["{}\t {}", '{},"{}"', '"{1}";{0}'])
@pytest.mark.parametrize("title", ["", "Our captions\n"])
def test_ids_and_captions_are_read_without_a_header(read_caption_pairs, row, title):
    rows = [("SET_01", "A dog, wet"), ("SET_02", "Cat")]
    assert read_caption_pairs(title + "\n".join(row.format(*cells) for cells in rows)) == rows


def test_header_with_a_digit_is_detected(write_file):
    assert read_manifest(write_file("col1,alt text\n7,A dog\n"), photos=["7.jpg"]).captions == ["A dog"]


def test_text_is_normalized_to_nfc(read_content):
    manifest = read_content("image,caption,id\ncafé.jpg,café,é\ncafe\u0301.jpg,cafe\u0301,e\u0301\n", group="id")
    assert (manifest.images, manifest.captions, manifest.groups) == (["café.jpg"] * 2, ["café"] * 2, ["é"] * 2)


def test_missing_separator_is_repaired_and_reported(read_content):
    manifest = read_content("image_name| comment_number| comment\na.jpg| 0| A dog\na.jpg| 4   2 dogs run .\n")
    assert manifest.captions == ["A dog", "2 dogs run ."]
    assert manifest.notes[1].startswith("line 3 has no separator")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no captions"),
        ("image,caption\n", "contains no captions"),
        ("image,caption\na.jpg,A dog, running\n", "line 2: the row has 3 cells"),
        ("image,caption,,\na.jpg,A dog, running,\n", "line 2: the row has 4 cells"),
        ("image,caption,note\na.jpg,A dog,\nb.jpg,A cat, asleep,\n", "line 3: the row has 4 cells"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A cat\n', "line 2: a double quote is not closed"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A nail of 6"\n', "line 2: a quote merges the rows up to line 3"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A nail of 6" \n', "line 2: a quote merges the rows up to line 3"),
        ('image,caption\na.jpg,"Stop" it says\n', "line 2: a double quote is not closed"),
        ('image,caption\na.jpg,"A dog" "A pup"\n', "line 2: a double quote is not closed"),
        ('image,caption\na.jpg,"A\ndog"\nb.jpg, \n', "line 4: 'b.jpg' has an empty caption"),
        ("image,caption\na.jpg\nb.jpg,[]\n", "1 more row (line 3)"),
        ("image,caption\na.jpg,A dog\n,A pup\n", "line 3: the caption 'A pup' has no image name"),
        ("image,Satz\na.jpg,Ein Hund\n", "--caption-column"),
        ("a.jpg,A dog,A pup\n", "no header"),
        ("a.jpg\nb.jpg,A cat\n", "line 1: 'a.jpg' has no caption cell"),
        ("a.jpg A dog\nb.jpg,A cat\n", "line 1: 'a.jpg A dog' has no caption cell"),
        ("a.jpg#0\tA dog\tchecked\n", "--caption-column"),
        ("image,caption\n\x1b[32ma.jpg,A dog\n", "control character"),
        ("a.jpg\nb.jpg\n", "only one column"),
        ("a.jpg#0\tA dog\nruns\n", "line 2: 'runs' is not 'name#number'"),
        ("image,caption\na.jpg,café\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("image,caption\n".encode("utf-16-le"), "not UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\n", "large-file pointer"),
        ("<!DOCTYPE html>", "web page"),
        (b"\x1f\x8b\x08", "compressed"),
    ],
)
def test_errors_name_the_line_and_cause(read_error, tmp_path, content, message):
    error_message = read_error(content)
    assert message in error_message
    assert error_message.startswith(str(tmp_path))


def test_invalid_column_flags_raise(read_error):
    table = "image,caption\na.jpg,A dog\n"
    assert "there is no column 'part'" in read_error(table, split="part")
    assert "there is no column '3'" in read_error(table, caption="3")
    assert "both image and caption" in read_error(table, caption="image")


def test_input_beyond_a_limit_raises(read_content, read_error):
    longest = "a" * limits.MAX_CAPTION_CHARACTERS
    assert read_content(f"image,caption\na.jpg,{longest}\n").captions == [longest]
    assert "line 2: the caption has 20,001" in read_error(f"image,caption\na.jpg,{longest}a\n")
    assert "line 2: the row is over the limit" in read_error("image,caption\n" + "a" * (limits.MAX_ROW_CHARACTERS + 1))
    assert "columns are over the limit" in read_error("image,caption" + ",x" * limits.MAX_COLUMNS)


def test_suspicious_rows_are_kept_and_listed(read_content):
    captions = ["A dog", "A", "A dog", "b.jpg", "nan", "12", "A cafÃ©", "狗"]
    manifest = read_content("image,caption\n" + "".join(f"a.jpg,{caption}\n" for caption in captions))
    assert manifest.captions == captions
    assert [entry.partition(":")[0] for entry in manifest.warnings] == [f"line {number}" for number in range(3, 9)]


@pytest.mark.parametrize("content", ['image| caption\na.jpg| "Stop"\n', 'caption\timage\n"Stop"\ta.jpg\n'])
def test_removed_quotes_are_reported_in_any_column(read_content, content):
    manifest = read_content(content)
    assert manifest.captions == ["Stop"] and any("double quotes" in note for note in manifest.notes)


def test_header_of_a_concatenated_file_is_never_a_caption(read_error):
    assert "line 3" in read_error("\ufeffimage,caption\na.jpg,a dog\n" * 2)

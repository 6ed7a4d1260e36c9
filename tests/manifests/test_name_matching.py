import pytest
from hypothesis import given
from hypothesis import strategies as st

from itm.manifests import match_names


@pytest.mark.parametrize(
    ("requested", "image_name"),
    [
        ("a/x.jpg", "a/x.jpg"),
        ("./a//x.jpg", "a/x.jpg"),
        ("a\\x.jpg", "a/x.jpg"),
        ("caf\u00e9.jpg", "cafe\u0301.jpg"),
        ("x.jpg", "a/b/x.jpg"),
        ("train2014/x.jpg", "x.jpg"),
        ("/data/set/a/x.jpg", "a/x.jpg"),
        ("C:\\Photos\\a\\x.jpg", "a/x.jpg"),
        ("../images/x.jpg", "x.jpg"),
        ("x.jpg", "X.JPG"),
        ("x.jpg", "x.png"),
        ("007", "007.jpg"),
        ("/data/upload/1/3f9a01bc-x.jpg", "a/x.jpg"),
        ("/data/upload/1/3f9a01bc-x.jpg", "3f9a01bc-x.jpg"),
        ("501.0", "501.jpg"),
        ("0.0", "0.jpg"),
        ("v1.2", "v1.2.jpg"),
        ("391895", "val2014/COCO_val2014_000000391895.jpg"),
        ("val2014/COCO_val2014_000000391895.jpg", "391895"),
        ("COCO_val2014_000000391895.jpg", "train2017/000000391895.jpg"),
    ],
)
def test_match_names_accepts_equivalent_spellings(requested, image_name):
    assert match_names([requested], ["other.jpg", image_name, "7.jpg"]) == {requested: image_name}


@pytest.mark.parametrize(
    ("requested", "available"),
    [
        (["cats/1.jpg"], ["dogs/1.jpg"]),
        (["cats/1.jpg"], ["1.jpg", "cats/2.jpg"]),
        (["/data/Cats/1.jpg"], ["1.png", "cats/2.jpg"]),
        (["1.jpg"], ["cats/1.jpg", "dogs/1.jpg"]),
        (["cats/1.jpg", "dogs/1.jpg"], ["1.jpg"]),
        (["x"], ["x.jpg", "x.png"]),
        (["x.jpg.1"], ["x.jpg"]),
        (["007"], ["7.jpg"]),
        (["20240101-x.jpg"], ["x.jpg", "20240102-x.jpg"]),
        (["/data/upload/1/3f9a01bc-x.jpg", "/data/upload/1/77d0e2aa-x.jpg"], ["x.jpg"]),
        (["img_7.jpg"], ["other_7.jpg"]),
        (["../../secret.jpg", "/etc/passwd"], ["x.jpg"]),
    ],
)
def test_match_names_omits_ambiguous_names(requested, available):
    assert match_names(requested, available) == {}


def test_match_names_never_reuses_a_matched_image():
    assert match_names(["x.jpg", "x.png", "sub/x.jpg"], ["x.jpg"]) == {"x.jpg": "x.jpg"}


def test_match_names_prefers_the_longest_suffix():
    assert match_names(["/d/a/1.jpg", "/d/1.jpg"], ["1.jpg", "a/1.jpg"]) == {
        "/d/a/1.jpg": "a/1.jpg",
        "/d/1.jpg": "1.jpg",
    }


def test_match_names_distinguishes_thousands_of_namesakes():
    available = [f"{number}/photo.jpg" for number in range(5_000)]
    assert match_names([f"/data/{name}" for name in available], available) == {f"/data/{n}": n for n in available}


names = st.lists(
    st.builds(
        "{}{}{}".format,
        st.sampled_from(["", "a/", "b/", "a/b/", "../", "/"]),
        st.sampled_from(["x", "X", "7", "000000000007"]),
        st.sampled_from(["", ".jpg", ".png"]),
    ),
    unique=True,
)


@given(names, names)
def test_match_names_is_one_to_one_and_order_independent(requested, available):
    result = match_names(requested, available)
    assert set(result.values()) <= set(available)
    assert len(set(result.values())) == len(result)
    assert all(result[name] == name for name in set(requested) & set(available))
    assert result == match_names(reversed(requested), reversed(available))

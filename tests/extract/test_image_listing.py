import errno
import json
import os

import pytest
from PIL import Image

from itm.errors import ItmError
from itm.extract.image_listing import ImageListing
from itm.files.walking import list_visible_files


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_listing_names_images_by_path_and_ignores_other_files(tmp_path):
    names = ["A.JPG", "cats/1.jpeg", "dogs/1.jpeg", "e\u0301t\u00e9/\u732b.png"]
    touch_files(tmp_path, *names, ".DS_Store", "._A.JPG", "notes.txt", ".thumbs/1.jpg", "__MACOSX/x.jpg")
    (tmp_path / "cats/loop").symlink_to(tmp_path)
    (tmp_path / "knot").symlink_to("knot")
    assert list(ImageListing(tmp_path).files) == [*names[:3], "\u00e9t\u00e9/\u732b.png"]


def test_unsupported_images_are_reported(tmp_path):
    for name in ("a.jpg", "a.NEF", "b.psd", "c.jpg_large", "download"):
        Image.new("RGB", (8, 8)).save(tmp_path / name, "TIFF" if name == "a.NEF" else "JPEG")
    touch_files(tmp_path, "a.txt", "LICENSE", "a.xmp")
    listing = ImageListing(tmp_path)
    assert list(listing.files) == ["a.jpg"]  # a raw file would open as its thumbnail
    raw, other, *unnamed = listing.describe_skipped_files()
    assert "a.NEF: it is a camera's raw file" in raw and "b.psd" in other
    assert len(unnamed) == 2 and all("Add .jpeg to its name" in line for line in unnamed)


def test_links_neither_rename_images_nor_bypass_exclusions(tmp_path):
    touch_files(tmp_path, "photos/trips/rome/1.jpg", "photos/private/x/2.jpg", "disk/2021/3.jpg", "photos/albums/4.jpg")
    links = {"albums/best": "../trips/rome", "albums/old": "../nas/2021", "nas": "../disk"}
    for link, target in (links | {"albums/us": "../private/x", "albums/2.jpg": "../private/x/2.jpg"}).items():
        (tmp_path / "photos" / link).symlink_to(target)
    for exclude in ("private", "private/*"):
        names = ImageListing(tmp_path / "photos", exclude).files
        assert list(names) == ["albums/4.jpg", "nas/2021/3.jpg", "trips/rome/1.jpg"]


def test_thumbnail_trash_and_snapshot_directories_are_ignored(tmp_path, test_data_directory):
    included_names = ["Photos Library.photoslibrary/originals/A/1.heic", "recycle/2.jpg", "resources/3.jpg"]
    ignored_names = ["$RECYCLE.BIN/S-1/$R1.jpg", "#snapshot/GMT/2.jpg", "a/@Recycle/2.jpg", "C Previews.lrdata/1.jpg"]
    touch_files(
        tmp_path, *included_names, *ignored_names, "Photos Library.photoslibrary/resources/derivatives/A/1_1_105_c.jpeg"
    )
    listing = ImageListing(tmp_path)
    assert list(listing.files) == included_names and len(listing.walk.ignored_directories) == 5
    expected = json.loads((test_data_directory / "cases/nas-folders/expected.json").read_text())["right"]
    assert list(ImageListing(test_data_directory / "cases/nas-folders/photos").files) == expected["names"]


def test_unreadable_subdirectory_is_reported_and_skipped(tmp_path, monkeypatch):
    def mock_scandir(path, original_scandir=os.scandir):
        if path.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_scandir(path)

    touch_files(tmp_path, "a.jpg", "locked/b.jpg", "z/c.jpg")
    monkeypatch.setattr(os, "scandir", mock_scandir)
    listing = ImageListing(tmp_path)
    assert list(listing.files) == ["a.jpg", "z/c.jpg"]
    assert listing.describe_skipped_files() == [f"Cannot list {tmp_path / 'locked'}: Permission denied."]
    for read in (lambda: ImageListing(tmp_path / "locked"), lambda: list(list_visible_files(tmp_path))):
        with pytest.raises(ItmError, match="Cannot list"):
            read()

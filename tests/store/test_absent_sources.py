"""An unavailable source causes neither lost nor duplicated images."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from itm.pipeline import image_extraction
from itm.store.dataset import Dataset


def test_images_distributed_over_new_directories_appear_once(extract_images, image_directory, store, tmp_path):
    extract_images()
    directories = [tmp_path / name for name in "abc"]
    for index, path in enumerate(sorted(image_directory.iterdir())):
        directories[index % 3].mkdir(exist_ok=True)
        path.rename(directories[index % 3] / f"new-{index}.png")
    results = [extract_images(directory=directory) for directory in directories]
    assert results[0]["images"] == 30 and not any(result["extracted"] for result in results)
    assert sorted(Dataset(store).images.names) == sorted(f"new-{index}.png" for index in range(30))


def test_duplicate_elsewhere_removes_no_image_of_an_unmounted_directory(
    run_cli, tiny_dataset, extract_images, image_directory, store, tmp_path
):
    (other_directory := tmp_path / "other").mkdir()
    for index in range(3):
        (image_directory / f"scene-00{index}.png").rename(other_directory / f"{index}.png")
    shutil.copy(image_directory / "scene-003.png", other_directory / "copy.png")
    extract_images()
    image_directory.rename(tmp_path / "unmounted")
    stderr = run_cli(*tiny_dataset.build_image_command(other_directory, store), "--prune").stderr
    assert len(Dataset(store).images.names) == 31
    assert "still uses 27 images" in stderr and f"itm forget {store} {image_directory}" in stderr


def test_missing_caption_file_is_reported_unless_replaced(run_cli, tiny_dataset, extract_text, store, tmp_path):
    extract_text(["a.png,a red star"], name="old.csv")
    (tmp_path / "old.csv").unlink()
    (tmp_path / "new.csv").write_text("image,caption\nb.png,a blue star")
    assert (
        f"itm forget {store} {tmp_path / 'old.csv'}"
        in run_cli(*tiny_dataset.build_text_command(tmp_path / "new.csv", store)).stderr
    )


@pytest.mark.parametrize("kind", ["mounted", "emptied", "unreadable"])
def test_unavailable_subdirectory_loses_no_features(extract_images, image_directory, tmp_path, monkeypatch, kind):
    def mock_stat(path, original=Path.stat, **options):
        result = original(path, **options)
        is_on_other_device = kind == "mounted" and path == subdirectory and os.listdir(path)  # noqa: PTH208
        return os.stat_result((*result[:2], result.st_dev + 1, *result[3:])) if is_on_other_device else result

    def mock_scandir(path, original=os.scandir):
        if kind == "unreadable" and path == subdirectory and not os.listdir(path):  # noqa: PTH208
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path)

    (subdirectory := image_directory / "inner").mkdir()
    monkeypatch.setattr(Path, "stat", mock_stat), monkeypatch.setattr(os, "scandir", mock_scandir)
    (image_directory / "scene-000.png").rename(subdirectory / "far.png")
    extract_images()
    (subdirectory / "far.png").rename(tmp_path / "far.png")
    assert [extract_images("--prune")["images"] for _ in range(2)] == [29 if kind == "emptied" else 30] * 2
    (tmp_path / "far.png").rename(subdirectory / "far.png")
    assert extract_images()["extracted"] == 0
    shutil.rmtree(subdirectory)
    assert extract_images()["images"] == 29


def test_unmount_during_extraction_loses_no_images(
    run_cli_expecting_error, tiny_dataset, extract_images, image_directory, store, monkeypatch
):
    def unmount_and_load_detector(*options, original=image_extraction.load_detector):
        shutil.rmtree(image_directory), image_directory.mkdir()
        return original(*options)

    extract_images()
    Image.new("RGB", (9, 9)).save(image_directory / "new.png")
    monkeypatch.setattr(image_extraction, "load_detector", unmount_and_load_detector)
    assert "mounted" in run_cli_expecting_error(*tiny_dataset.build_image_command(image_directory, store), "--prune")
    assert len(Dataset(store).images.names) == 30


def test_broken_directory_link_keeps_its_images_even_with_prune(extract_images, image_directory, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (image_directory / "scene-000.png").rename(disk / "far.png")
    (image_directory / "linked").symlink_to(disk)
    extract_images()
    disk.rename(tmp_path / "away")
    assert extract_images("--prune")["images"] == 30
    (tmp_path / "away").rename(disk)
    assert extract_images()["extracted"] == 0
    (image_directory / "linked").unlink()
    assert extract_images()["images"] == 29

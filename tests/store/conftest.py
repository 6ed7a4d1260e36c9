import shutil

import pytest


@pytest.fixture
def image_directory(tiny_dataset, tmp_path):
    return shutil.copytree(tiny_dataset.image_directory, tmp_path / "photos")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "data" / "store"


@pytest.fixture
def extract_images(run_cli_json, tiny_dataset, image_directory, store):
    return lambda *flags, directory=image_directory: run_cli_json(
        *tiny_dataset.build_image_command(directory, store), *flags
    )


@pytest.fixture
def extract_text(run_cli_json, tiny_dataset, store, tmp_path):
    def run(rows, *flags, name="captions.csv"):
        (tmp_path / name).write_text("image,caption\n" + "\n".join(rows))
        return run_cli_json(*tiny_dataset.build_text_command(tmp_path / name, store), "--split", "train", *flags)

    return run


@pytest.fixture
def extract_hashed_captions(run_cli_json, store, tmp_path):
    """Return a function that adds one caption for each image in `names`, without an explicit split."""

    def run(names, *flags, name="hashed.csv", person=lambda image: image):
        rows = (f"{image},a picture of some shapes,{person(image)}\n" for image in names)
        (tmp_path / name).write_text("image,caption,person\n" + "".join(rows))
        return run_cli_json("extract-text", tmp_path / name, "--out", store, "--encoder", "none", *flags)

    return run

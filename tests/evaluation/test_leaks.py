"""Leaks between a run's training images and a test set in another store."""

from PIL import Image

from itm.store.dataset import Dataset


def test_recompressed_training_images_are_counted_as_leaks_in_another_store(
    run_cli_json, tiny_dataset, train_run, tmp_path
):
    dataset, image_directory, store = Dataset(tiny_dataset.store), tmp_path / "photos", tmp_path / "store"
    image_directory.mkdir()
    for index, name in enumerate(dataset.split("train").images[:2] + dataset.split("test").images[:3]):
        Image.open(tiny_dataset.image_directory / name).save(image_directory / f"{index}.jpg", quality=80)
    (caption_path := tmp_path / "new.csv").write_text(
        "image,caption\n" + "".join(f"{n}.jpg,a red star\n" for n in range(5))
    )
    run_cli_json(*tiny_dataset.build_image_command(image_directory, store))
    run_cli_json(*tiny_dataset.build_text_command(caption_path, store), "--split", "test")
    for split in ("test", "all"):
        protocol = run_cli_json("evaluate", train_run(), "--store", store, "--split", split)["protocol"]
        assert (protocol["leaks"], protocol["trained_on"]) == ({"near copy": 2}, 0)

import subprocess
import sys


def test_info_shows_the_counts_splits_and_first_rows_of_a_manifest(run_cli_json, run_cli, tiny_dataset):
    result = run_cli_json("info", tiny_dataset.captions)
    assert (result["images"], result["captions"]) == (30, 90)
    assert result["splits"]["test"] == {"images": 6, "captions": 18}
    assert "scene-000.png  test" in run_cli("info", tiny_dataset.captions).stdout


def test_image_in_two_splits_is_listed_by_info_and_rejected_by_extraction(
    run_cli, run_cli_expecting_error, tiny_dataset, tmp_path
):
    (manifest := tmp_path / "c.csv").write_text("image,caption,split\na.jpg,a dog,train\na.jpg,a cat,test\n")
    assert "a.jpg: train, test" in run_cli("info", manifest).stdout
    assert "two splits" in run_cli_expecting_error(*tiny_dataset.build_text_command(manifest, tmp_path / "store"))


def test_info_shows_the_counts_and_the_extractor_of_a_store(run_cli_json, run_cli, tiny_dataset):
    result = run_cli_json("info", tiny_dataset.store, "--verify")
    assert (result["images"], result["captions"], result["shape"], result["without_photo"]) == (30, 90, [36, 48], [])
    assert "grid on" in run_cli("info", tiny_dataset.store).stdout


def test_info_shows_the_settings_and_progress_of_a_run(run_cli_json, run_cli, train_run):
    [member] = run_cli_json("info", train_run())["members"]
    assert (member["epoch"], member["settings"]["width"]) == (3, 16)
    assert "epoch 3 of 3; best val rSum" in run_cli("info", train_run()).stdout


def test_help_and_info_do_not_import_torch(tiny_dataset):
    program = (
        "import sys; from itm.cli import main\n"
        f"for args in [['--help'], ['train', '--help'], ['info', {str(tiny_dataset.store)!r}]]:\n"
        "    main(args, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert (
        "extract-images"
        in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    )

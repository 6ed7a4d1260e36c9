"""The `demo` command: DMRSN trained on drawn scenes, with a grid of DINOv2 features and frozen BERT."""

import shlex
from pathlib import Path
from typing import Any

from itm.config import Overrides
from itm.errors import ItmError
from itm.files.outputs import check_output_directory
from itm.files.reading import read_json
from itm.files.writing import write_json
from itm.pipeline.evaluation import Evaluation, evaluate
from itm.pipeline.image_extraction import extract_images
from itm.pipeline.text_extraction import extract_text
from itm.pipeline.training import train
from itm.progress import log
from itm.scenes import build_scenes, write_scenes

MARKER_FILE = "itm-demo.json"  # It marks a directory that the demo may overwrite.
VERSION = 2  # Raised when the captions or settings change, since an older demo's run cannot be resumed then.
GRID = {"side": 112}  # The shapes are large, so a quarter of DINOv2's default patch count is enough.
SMALL_MODEL_SETTINGS = {
    "width": 64,
    "node_width": 32,
    "queries": "words",
    "box_spread": 4,
    # This trains every word to match a region. The hinge loss needs only one word for each shape.
    "encoder_loss": True,
    "batch_size": 48,
    "epochs": 20,
    "learning_rate": 4e-3,
    "decay_every": 0,
}
# With captions of one shape too, the narrower model's words attend to their shapes less often.
SETTINGS = SMALL_MODEL_SETTINGS | {"width": 128, "epochs": 18, "learning_rate": 3e-3}


def demo(
    out: str | Path, *, device: str | None = None, precision: str = "auto", settings: Overrides | None = None
) -> Evaluation:
    """Draw scenes into `out`, extract them, train a small DMRSN with `settings`, and evaluate it."""
    directory, scenes = Path(out), build_scenes()
    _initialize_directory(directory, {"scenes": len(scenes), "version": VERSION})
    store, run, settings = directory / "store", directory / "run", {**SETTINGS, **(settings or {})}
    device_options: dict[str, Any] = {"device": device, "precision": precision}
    image_directory, captions = write_scenes(directory, scenes, shape_captions=True)
    log.info(f"Drew {len(scenes)} scenes in {image_directory}, captioned in {captions}")
    log.info("They come in sets of four that differ only in the shapes' positions. Each set is in one split.")
    arguments = ["extract-images", image_directory, "--out", store, "--detector", "grid"]
    log.info(f"\n1/4  {format_command(*arguments, settings=GRID)}")
    extract_images(image_directory, store, detector="grid", settings=GRID, **device_options)
    log.info(f"\n2/4  {format_command('extract-text', captions, '--out', store)}")
    extract_text(captions, store, **device_options)
    arguments = ["train", store, "--out", run, "--model", "dmrsn", "--recipe", "paper"]
    log.info(f"\n3/4  {format_command(*arguments, settings=settings)}")
    train(store, run, model="dmrsn", recipe="paper", settings=settings, **device_options)
    log.info(f"\n4/4  {format_command('evaluate', run)}")
    return evaluate(run, **device_options)


def format_command(*arguments: object, settings: Overrides | None = None) -> str:
    """Return the shell command that runs `itm` with `arguments` and `settings`."""
    assignments = [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={value}")]
    return shlex.join(["itm", *map(str, arguments), *assignments])


def _initialize_directory(directory: Path, marker: dict[str, int]) -> None:
    check_output_directory(directory, "demo", MARKER_FILE)
    if (directory / MARKER_FILE).is_file() and read_json(directory / MARKER_FILE) != marker:
        raise ItmError(f"{directory} contains the demo of another version of itm. Delete it, or choose another --out.")
    write_json(directory / MARKER_FILE, marker)

"""The `pack` and `push` commands, which distribute a run."""

import tempfile
from pathlib import Path
from typing import Any

from itm.device import select_device
from itm.distributed import ProcessGroup
from itm.errors import ItmError
from itm.evaluation.benchmark import Benchmark
from itm.progress import log
from itm.runs.card import CardMetrics, render_model_card
from itm.runs.hub import Destination, Repository, is_hub_name
from itm.runs.model import Model
from itm.runs.packing import (
    CARD,
    UNLOCATED,
    check_destination,
    is_pack,
    list_upload_files,
    to_portable_config,
    write_pack,
)
from itm.runs.paths import resolve_model_path
from itm.runs.run import Run
from itm.store.dataset import Dataset


def pack(
    run: str | Path,
    out: str | Path,
    *,
    evaluate: bool = True,
    name: str = "RUN",
    device: str | None = None,
    **test_set: Any,
) -> dict[str, Any]:
    """Write a run's weights, settings and model card into `out`.

    The card's metrics are for `store`, `split`, `folds` and `shortlist`, as in `evaluate`. Its commands use `name`.
    """
    if is_hub_name(out):
        raise ItmError(f"--out takes a directory. To upload, run: itm push {run} OWNER/NAME")
    if test_set and not evaluate:
        raise ItmError(f"--{next(iter(test_set))} selects the card's metrics, so it conflicts with --no-evaluate.")
    source, directory = Run(resolve_model_path(run)), Path(out)
    config = to_portable_config(source.read_config())
    if directory.resolve() == source.path.resolve():
        raise ItmError(f"{out} is the run itself. Give a new or empty directory for the pack.")
    check_destination(directory)
    # These are read before the weights, which a running job may still replace.
    metrics, unfinished = source.read_metrics(), source.describe_unfinished()
    model = Model(source.path, select_device(device, "auto"))
    if unfinished:
        log.warning(f"Training has not finished, and the card says so: {unfinished}.")
    if any(extractor and extractor.weights == UNLOCATED for extractor in (config.images, config.text)):
        log.warning("An encoder of this run is not on the Hub, so the pack has only its hash. Send that model as well.")
    measured = _evaluate_for_card(model, **test_set) if evaluate else None
    members = {name: (model.get_checkpoint_tensors(name), model.steps[name]) for name in model.members}
    files = write_pack(
        source, members, metrics, render_model_card(model, name, metrics, unfinished, measured), directory
    )
    return {
        "pack": str(directory),
        "card": str(directory / CARD),
        "files": files,
        "bytes": sum((directory / file).stat().st_size for file in files),
        "rsum": measured.summary["rsum"] if measured else None,
    }


def _evaluate_for_card(
    model: Model,
    store: str | Path | None = None,
    split: str | None = None,
    folds: int = 1,
    shortlist: int | None = None,
) -> CardMetrics | None:
    """Evaluate `model`. Return None if there is no test split, unless `store` or `split` was given."""
    try:
        dataset = Dataset(store or model.find_training_store())
        test_split = dataset.split(split or "test")
    except ItmError as error:
        if store or split:
            raise
        log.warning(f"The card gets no test figures. {error}")
        return None
    evaluation = Benchmark(dataset, test_split, folds, shortlist, ProcessGroup.join(model.hardware)).evaluate([model])
    return CardMetrics(evaluation.summary, evaluation.table().to_markdown(floatfmt=".1f"))


def push(
    run: str | Path, repository: str, *, public: bool = False, replace: bool = False, **options: Any
) -> dict[str, Any]:
    """Upload a pack as it is, or a run after packing it with `pack`'s `options`."""
    source, destination = resolve_model_path(run), Destination(Repository.parse(repository), public, replace)
    Run(source).read_config()
    if is_pack(source) and options:
        raise ItmError(f"{run} is packed, and its card is sent as it is. Remove the flags of `itm pack`.")
    destination.check()
    with tempfile.TemporaryDirectory(prefix="itm-") as temporary_directory:
        if not is_pack(source):
            source = Path(pack(source, temporary_directory, name=str(destination.repository), **options)["pack"])
        files = list_upload_files(source)
        commit = destination.upload(source, files)
    return {"model": str(destination.repository), "commit": commit, "private": not public, "files": files}

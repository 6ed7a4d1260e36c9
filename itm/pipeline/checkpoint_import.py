"""The `import checkpoint` command, which converts another project's checkpoint to a run."""

from pathlib import Path
from typing import Any

from itm.convert.checkpoints import read_checkpoint, read_vocabulary
from itm.errors import ItmError
from itm.files.locking import lock_directory
from itm.files.outputs import check_output_directory
from itm.files.reading import compute_sha256
from itm.store import Extractor

PUBLISHED_REGION_COUNT = 36


def import_checkpoint(
    file: str | Path, vocab: str | Path, out: str | Path, *, features_id: str | None = None, regions: int | None = None
) -> dict[str, Any]:
    """Convert the SGR, SAF, SCAN, VSE∞ or RCAR checkpoint `file`, with the vocabulary `vocab`, to the run `out`."""
    import torch  # `import features` does not need torch.

    from itm.match import InputSpec
    from itm.runs.config import MemberConfig, RunConfig, resolve_architecture
    from itm.runs.run import Run, load_weights, write_tensors

    file, vocab, run = Path(file), Path(vocab), Run(Path(out))
    check_output_directory(run.path, "run", "run.json")
    words, checkpoint = read_vocabulary(vocab), read_checkpoint(file)
    if len(words) != checkpoint.vocabulary:
        hint = f", probably {checkpoint.data}_vocab.json" if checkpoint.data else ""
        raise ItmError(
            f"{vocab} has {len(words):,} words, and {file} was trained on {checkpoint.vocabulary:,}. "
            f"Give the vocabulary that it was trained with{hint}."
        )
    if regions and checkpoint.regions not in (None, regions):
        raise ItmError(
            f"{file} has weights for exactly {checkpoint.regions} regions, got --regions {regions}. Omit it."
        )
    regions = checkpoint.regions or regions or PUBLISHED_REGION_COUNT
    inputs = InputSpec(regions, checkpoint.region_width, boxes=False, vocabulary=len(words))
    try:
        settings = checkpoint.architecture | {"shortlists": False, "standardise": False}
        member = MemberConfig(
            checkpoint.model, *resolve_architecture(checkpoint.model, "paper", False, inputs, [settings])
        )
    except ItmError as error:
        raise ItmError(f"{file} has options that itm's {checkpoint.model} does not support. {error}") from error
    matcher = member.build_model(inputs).stored_module
    weights = {name: torch.from_numpy(array) for name, array in checkpoint.weights.items()}
    load_weights(
        matcher, weights if member.encoder else {key.partition(".")[2]: tensor for key, tensor in weights.items()}, file
    )
    extractor = Extractor("imported", features_id or None)
    config = RunConfig(member.name, "imported", [member], inputs, extractor, None, init=compute_sha256(file)[:16])
    with lock_directory(run.path):
        # An interrupted import may have written no vocabulary.
        has_other_vocabulary = (run.path / "vocabulary.json").exists() and run.read_vocabulary() != words
        if run.exists() and (run.read_config() != config or has_other_vocabulary):
            raise ItmError(
                f"{run.path} already contains another run, or this checkpoint with another vocabulary or "
                "--features-id. Choose a new --out."
            )
        # This comes first, so that the directory of an interrupted import is recognized as a run.
        run.write_config(config, words)
        write_tensors(run.get_best_path(member.name), matcher.state_dict(), {})
    shape = [inputs.regions, inputs.region_width]
    return {"run": str(run.path), "model": member.name, "words": len(words), "shape": shape, **checkpoint.architecture}

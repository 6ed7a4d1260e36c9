"""Evaluate a model, an ensemble or a score matrix, or compare several methods."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from itm.config import Overrides
from itm.device import select_device
from itm.distributed import ProcessGroup
from itm.errors import ItmError
from itm.evaluation.benchmark import Benchmark, Evaluation
from itm.evaluation.comparison import compare_methods, find_matching_benchmark
from itm.evaluation.eccv import EccvBenchmark
from itm.evaluation.methods import Source, group_into_methods
from itm.evaluation.score_files import ScoreFile, is_score_file, to_score_matrix
from itm.files.outputs import check_output_file
from itm.runs.hub import is_hub_name
from itm.runs.model import Model
from itm.store.dataset import Dataset

__all__ = ["Evaluation", "compare", "evaluate", "evaluate_scores"]
Paths = str | Path | Sequence[str | Path]


def evaluate(
    runs: Paths, *, store: str | Path | None = None, save_scores: str | Path | None = None, **options: Any
) -> Evaluation:
    """Evaluate a model, the ensemble of several `runs`, or a score file, on a split of `store`.

    `options` are `split`, `folds`, `shortlist`, `benchmark`, `allow_missing`, `device`, `precision` and `settings`.
    """
    paths = _to_list(runs)
    if any(name for name, _ in resolve_row_names(paths)):
        raise ItmError("NAME=RUN names a row of a comparison. Add --each, or give the runs without names.")
    sources, build_benchmark = _open_sources(paths, **options)
    files = [source for source in sources if isinstance(source, ScoreFile)]
    if files and len(sources) > 1:
        raise ItmError(
            f"{files[0].path} is a score file, which cannot be a member of an ensemble. Add --each to compare them, "
            "or average the matrices into one file."
        )
    models = [source for source in sources if isinstance(source, Model)]
    benchmark = build_benchmark(_resolve_store(store, sources))
    output_path = Path(save_scores) if save_scores and benchmark.process_group.is_main else None
    if output_path:
        check_output_file(output_path, [file.path for file in files])
    evaluation = benchmark.evaluate_file(files[0]) if files else benchmark.evaluate(models)
    if output_path:
        evaluation.save_scores(output_path)
    return evaluation


def evaluate_scores(
    scores: Tensor | np.ndarray,
    store: str | Path,
    split: str = "test",
    *,
    folds: int = 1,
    benchmark: str | None = None,
    allow_missing: bool = False,
    name: str = "scores",
) -> Evaluation:
    """Evaluate `scores` [I, C], whose rows and columns are the images and captions of `split` in `store`, in order.

    `name` labels the row of the table. The other keywords are the flags of `itm evaluate`.
    """
    dataset = Dataset(store)
    full_split = dataset.split(split, allow_missing)
    matrix = to_score_matrix(scores, len(full_split.images), len(full_split.captions), f"`scores` for {split}")
    eccv = EccvBenchmark.from_split(dataset, full_split) if _is_eccv(benchmark) else None
    if eccv and len(eccv.columns) < matrix.shape[1]:
        matrix = matrix[:, eccv.columns]
    evaluated_split = eccv.split if eccv else full_split
    return Benchmark(dataset, evaluated_split, folds, None, ProcessGroup(), eccv).evaluate_scores(matrix, name)


def compare(
    runs: Paths | Mapping[str, Paths],
    *,
    store: str | Path | None = None,
    callback: Callable[[Evaluation], object] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate each of `runs` on the test set of `store` or of the first model, and compare their methods.

    `runs` may map each method's name to its runs, or contain "NAME=RUN" items. `options` are those of `evaluate`.
    `callback` receives the `Evaluation` of each run.
    """
    named_paths: list[tuple[str | None, str | Path]]
    if isinstance(runs, Mapping):
        named_paths = [(name, path) for name, paths in runs.items() for path in _to_list(paths)]
    else:
        named_paths = list(resolve_row_names(_to_list(runs)))
    sources, build_benchmark = _open_sources([path for _, path in named_paths], **options)
    methods = group_into_methods(sources, [name for name, _ in named_paths])
    reference = build_benchmark(_resolve_store(store, sources))
    models = [source for source in sources if isinstance(source, Model)]
    benchmarks = [
        find_matching_benchmark(reference, source, build_benchmark)
        if not store and isinstance(source, Model) and source is not models[0]
        else reference
        for source in sources
    ]
    return compare_methods(methods, sources, benchmarks, callback)


def _to_list(runs: Paths) -> list[str | Path]:
    paths = [runs] if isinstance(runs, str | PathLike) else list(runs)
    if not paths:
        raise ItmError("`runs` is empty. Give at least one run, store or score file.")
    return paths


def resolve_row_names(arguments: Sequence[str | Path]) -> Iterator[tuple[str | None, str | Path]]:
    """Yield a name and a path for each of `arguments`, or for each match of the pattern in "NAME=PATTERN".

    An existing path is never divided, and both a name and a pattern may contain "=".
    """
    for argument in arguments:
        text = fspath(argument)
        if "=" not in text[1:] or Path(text).exists():
            yield None, argument
            continue
        for index in (index for index, character in enumerate(text) if character == "=" and 0 < index < len(text) - 1):
            pattern = text[index + 1 :]
            if paths := [pattern] if is_hub_name(pattern) else _expand_pattern(pattern):
                yield from ((text[:index], path) for path in paths)
                break
        else:
            raise ItmError(f"{text} does not exist, and as NAME=RUN it matches no run, store or score file.")


def _expand_pattern(pattern: str) -> list[str]:
    path = Path(pattern).expanduser()
    return (
        [str(path)] if path.exists() else sorted(map(str, Path(path.anchor).glob(str(path.relative_to(path.anchor)))))
    )


def _resolve_store(store: str | Path | None, sources: Sequence[Source]) -> Path:
    """Return `store`, or by default the store of the first model in `sources`."""
    if store:
        return Path(store)
    for source in sources:
        if isinstance(source, Model):
            return source.find_training_store()
    raise ItmError(f"{sources[0].path} is a score file, which needs the store that defines its split. Add --store.")


def _is_eccv(benchmark: str | None) -> bool:
    if benchmark not in (None, "eccv"):
        raise ItmError(f"`benchmark` must be 'eccv' or None, got {benchmark!r}.")
    return benchmark is not None


def _open_sources(
    paths: Sequence[str | Path],
    *,
    split: str = "test",
    folds: int = 1,
    shortlist: int | None = None,
    benchmark: str | None = None,
    allow_missing: bool = False,
    device: str | None = None,
    precision: str = "auto",
    settings: Overrides | None = None,
) -> tuple[list[Source], Callable[[Path], Benchmark]]:
    """Open each of `paths`, and return them with a function that builds the requested test set of a store."""
    paths, is_eccv = _to_list(paths), _is_eccv(benchmark)
    model_flags = {"--shortlist": shortlist, "--set": settings, "--precision": precision != "auto"}
    if all(map(is_score_file, paths)) and (flag := next(filter(model_flags.get, model_flags), None)):
        raise ItmError(f"{flag} changes how a model scores, and {paths[0]} is read as a score file. Omit {flag}.")
    device_config = select_device(device, precision)
    process_group = ProcessGroup.join(device_config)

    def build_benchmark(store: Path) -> Benchmark:
        dataset = Dataset(store)
        full_split = dataset.split(split, allow_missing)
        eccv = EccvBenchmark.from_split(dataset, full_split) if is_eccv else None
        return Benchmark(dataset, eccv.split if eccv else full_split, folds, shortlist, process_group, eccv)

    sources = [
        ScoreFile.from_path(Path(path)) if is_score_file(path) else Model(path, device_config, settings)
        for path in paths
    ]
    return sources, build_benchmark

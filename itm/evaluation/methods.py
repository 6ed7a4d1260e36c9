"""Group the runs of a comparison into methods. The runs of one method differ only by their training seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from itm.config import to_json_dict
from itm.errors import ItmError, format_list
from itm.evaluation.score_files import ScoreFile
from itm.progress import log
from itm.runs.model import Model

Source = Model | ScoreFile


@dataclass(frozen=True)
class Method:
    name: str
    run_indices: list[int]  # The indices of its runs among the compared sources. A repeated run is listed once.
    covers_seeds: bool  # It has several runs or needs no training, so that its variance over seeds can be estimated.


def group_into_methods(sources: Sequence[Source], names: Sequence[str | None]) -> list[Method]:
    """Group `sources` by their `names`, or by their configuration if unnamed, in the order of first occurrence."""
    groups: dict[tuple[str | None, str | None], dict[str, int]] = {}
    for index, (source, name) in enumerate(zip(sources, names, strict=True)):
        run_id = _identify_run(source)
        key = (name, None) if name else (None, _describe_training(source) or run_id)
        groups.setdefault(key, {}).setdefault(run_id, index)
    methods = []
    for (name, _), indices_by_id in groups.items():
        indices = list(indices_by_id.values())
        paths, first_source = [str(sources[index].path) for index in indices], sources[indices[0]]
        default_name = f"mean of {', '.join(paths)}" if len(paths) > 1 else paths[0]
        is_zero_shot = isinstance(first_source, Model) and not first_source.run
        methods.append(Method(name or default_name, indices, len(indices) > 1 or is_zero_shot))
    _check_seeds(methods, sources)
    return methods


def _identify_run(source: Source) -> str:
    """Return a key that is equal for copies of one run."""
    return source.weights_hash if isinstance(source, Model) and source.run else str(source.path.resolve())


def _describe_training(source: Source) -> str | None:
    """Return a key that is equal for runs that differ only by seed, or None if `source` records no seed."""
    if isinstance(source, ScoreFile) or source.config.seed is None:
        return None
    return json.dumps([to_json_dict(replace(source.config, seed=None, store=None)), source.describe_unfinished()])


def _check_seeds(methods: Sequence[Method], sources: Sequence[Source]) -> None:
    """Warn of a method that mixes configurations, and raise an error if two methods are seeds of one."""
    seeds_by_method = []
    for method in methods:
        runs, seeds = [sources[index] for index in method.run_indices], dict[str, set[int | None]]()
        for run in runs:
            if isinstance(run, Model) and (training := _describe_training(run)):
                seeds.setdefault(training, set()).add(run.config.seed)
        if len(seeds) > 1:
            log.warning(
                f"The runs of {method.name} differ by more than their seed, and are averaged nevertheless: "
                f"{format_list(run.path for run in runs)}."
            )
        seeds_by_method.append((method.name, seeds))
    for (first_name, first_seeds), (second_name, second_seeds) in combinations(seeds_by_method, 2):
        # Rows with a seed in common are allowed, because the code may have changed between them.
        if any(first_seeds[key].isdisjoint(second_seeds[key]) for key in first_seeds.keys() & second_seeds.keys()):
            raise ItmError(
                f"{first_name} and {second_name} differ only by their seed, so they are one method. "
                "Give their runs the same name, or none."
            )

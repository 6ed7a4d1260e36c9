"""Builds the weighted sum of the `fast` recipe."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field

from itm.match.encoders.towers import Towers
from itm.match.matcher import PairScorer
from itm.match.score.dual import AdaptedCosine, BestRegion, KeywordCosine, KeywordOffset, ZeroShotCosine
from itm.match.score.hubness import HubnessCorrection, build_banks
from itm.match.score.terms import Alignment, GlobalCosine, Head, Term
from itm.match.score.weighted_sum import WeightedSum

# The initial weights, until `val` shows better ones. On a dual encoder, the tower weights start at 0.
TOWER_WEIGHTS = {"global": 1.0, "word": 1.0, "head": 0.3, "hub": 0.7}
KEYWORD_WEIGHTS = {"keyword": 0.5, "region": 0.5}

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


@dataclass(frozen=True)
class TermWeights:
    """The weights of the terms. A weight that is None is fitted on `val`."""

    adapter_weight: Weight = None
    global_weight: Weight = None
    word_weight: Weight = None
    head_weight: Weight = None
    hub_weight: Weight = None
    keyword_weight: Weight = None
    region_weight: Weight = None

    def get_overrides(self) -> dict[str, float]:
        """Return the weights that are set, by the name of their term."""
        return {key.removesuffix("_weight"): value for key, value in asdict(self).items() if value is not None}


def build_weighted_sum(
    pooled_dim: int,
    build_towers: Callable[[], Towers] | None = None,
    build_head: Callable[[], PairScorer] | None = None,
    stored_keys: Collection[str] | None = None,
) -> WeightedSum:
    """Build every term that training may weight, or only the modules that a checkpoint's `stored_keys` contain.

    `pooled_dim` is the dimension of a dual encoder's embeddings, or 0 without one.
    """

    def is_included(path: str) -> bool:
        return stored_keys is None or any(key.startswith(f"{path}.") for key in stored_keys)

    weights = dict.fromkeys(TOWER_WEIGHTS, 0.0) if pooled_dim else TOWER_WEIGHTS
    towers = build_towers() if build_towers and is_included("towers") else None
    builders: dict[str, Callable[[], Term]] = {}
    if pooled_dim:
        builders["zero_shot"] = lambda: ZeroShotCosine(1.0)
        builders["adapter"] = lambda: AdaptedCosine(pooled_dim)
    if towers and build_head:
        builders["global"] = lambda: GlobalCosine(weights["global"])
        builders["word"] = lambda: Alignment(weights["word"])
        builders["head"] = lambda: Head(build_head(), weights["head"])
    if pooled_dim:
        builders["keyword"] = lambda: KeywordCosine(pooled_dim, KEYWORD_WEIGHTS["keyword"])
        builders["region"] = lambda: BestRegion(pooled_dim, KEYWORD_WEIGHTS["region"])
        builders["offset"] = KeywordOffset
    tower_dim = towers.settings.width if towers and is_included("terms.hub.banks.tower_photos") else 0
    builders["hub"] = lambda: HubnessCorrection(build_banks(pooled_dim, tower_dim), weights["hub"])
    return WeightedSum({name: build() for name, build in builders.items() if is_included(f"terms.{name}")}, towers)

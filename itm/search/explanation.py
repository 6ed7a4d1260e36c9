"""The explanation of one pair's score, by word. W is the number of words, and R the number of regions."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from itm.errors import ItmError
from itm.match import Encoded, Explanation
from itm.match.score.query_length import compute_keyword_share, count_words
from itm.match.score.terms import Head
from itm.runs.scorer import require_finite
from itm.search.confidence import MATCH_CONFIDENCE, Calibration
from itm.search.image_files import ImageFiles
from itm.search.localization import select_regions
from itm.search.name_filter import QueryError
from itm.search.queries import QueryImage, QueryReader, to_caption_batch
from itm.search.spans import Word, group_tokens_into_words

WORD_LOGIT_SCALE = 100  # Approximately the scale that dual encoders apply to their cosines in training.
REGION_LOGIT_SCALE = 2.5  # It multiplies the standardized cosines of a query with the regions.


@dataclass(frozen=True)
class NodeWeights:
    """The weight of each similarity node of a pair. A word's weight is the sum of its tokens' weights."""

    whole: float  # The weight of the global node.
    words: list[float]  # [W]
    markers: float  # The total weight of the special tokens at a caption's start and end.


@dataclass(frozen=True)
class MemberExplanation:
    """One matcher's explanation. The field names are the keys of `members` in `itm explain --json`."""

    model: str
    score: float
    attention: list[list[float]]  # [W, R]: a word's row is the mean of its tokens' rows, and sums to 1.
    weights: dict[str, NodeWeights] = field(default_factory=dict)
    cells: list[str] = field(default_factory=list)
    # For each layer [source cell, target cell], and for the last layer [cell, 1].
    paths: list[list[list[float]]] = field(default_factory=list)
    regions_ask: bool = False  # Each region attends over the tokens, so a word's row is the sum of its tokens' rows.
    label: str = "attention"  # The name of the quantity in `attention`, for a model without attention.
    counts: bool = True  # Whether `attention` contributes to the score.
    whole_query: bool = False  # The full text was compared with the regions, so every word has the same row.


@dataclass(frozen=True)
class PairExplanation:
    """The explanation of a pair's score. Except for `source`, the field names are the keys of `itm explain --json`."""

    image: str | None  # The image's name in the store, or its path.
    caption: str
    score: float
    words: list[str]
    attention: list[list[float]]  # [W, R]: the map of the component that dominates the score.
    boxes: list[list[float]] | None  # [R, 4]: x1 y1 x2 y2 in pixels
    size: list[int] | None  # width, height
    members: list[MemberExplanation]
    cut: bool = False  # The caption was truncated to the model's length.
    model: str = ""  # The model's display name.
    label: str = "attention"  # `label`, `counts` and `whole_query` are as in `MemberExplanation`.
    counts: bool = True
    whole_query: bool = False
    # Whether `attention` is the members' mean. If not, the members are a head with a separate map.
    from_members: bool = True
    # The contribution of each term, if the score is a sum of terms.
    terms: dict[str, float] = field(default_factory=dict)
    box: list[float] | None = None  # The box of the region that shows a short query, if one is reliable.
    # The source of the image's pixels.
    source: Path | bytes | ImageFiles | None = field(default=None, repr=False, compare=False)

    def numbers(self) -> dict[str, Any]:
        """Return the dictionary that `itm explain --json` prints."""
        fields = {key: value for key, value in vars(self).items() if key != "source"}
        return fields | {"members": [asdict(member) for member in self.members]}

    def _repr_png_(self) -> bytes:
        """Render the figure. A notebook calls this method on the object, so it is the only upward import of `views`."""
        png: bytes = resolve_name("itm.views.explanation_plot:render_explanation")(self, dpi=130)
        return png


@torch.inference_mode()
def explain_pair(
    queries: QueryReader, query_image: QueryImage, caption: str, get_calibration: Callable[[Encoded], Calibration]
) -> PairExplanation:
    """Explain the score of `query_image` with `caption`. `get_calibration` receives the encoded image."""
    model, [query_text] = queries.model, queries.read_user_texts([caption])
    words, text = group_tokens_into_words(caption, query_text.spans), to_caption_batch([query_text])
    if not words:
        raise QueryError(f"The caption {caption[:40]!a} contains no word. Describe the image in a few words.")
    word_texts, device = [caption[word.start : word.stop] for word in words], model.hardware.device
    image, query = model.scorer.encode(query_image.features), model.scorer.encode(text)
    score, members = float(require_finite(model.scorer.score_all_pairs(image, query))), []
    with model.hardware.with_evaluation_precision().autocast():
        terms = model.scorer.model.compute_contributions(query_image.features.to(device), text.to(device))
        cosines = model.scorer.model.compute_region_cosines(image, query)
        uses_dual_encoder = bool(terms and model.config.inputs.pooled_width)
        # With a dual encoder only a head has an explanation, and it does not contribute to the score of keywords.
        for name, matcher in () if uses_dual_encoder and Head.label not in terms else model.members.items():
            pair = (image, query) if len(model.members) == 1 else (image.terms[name], query.terms[name])
            if explanation := matcher.explain(*pair):
                member_score = float(matcher.score_pairs(*pair))
                members.append(
                    _aggregate_by_word(model.titles[name], member_score, explanation, words, len(query_text.tokens))
                )
    if cosines is not None and float(compute_keyword_share(torch.tensor(count_words(caption)))) > 1 / 2:
        region_weights = (REGION_LOGIT_SCALE * cosines[0] / (cosines.std() + 1e-9)).float().softmax(0)
        primary = MemberExplanation(
            model.name, score, [region_weights.tolist()] * len(words), label="best region", whole_query=True
        )
    elif uses_dual_encoder:
        similarities = _compute_zero_shot_attention(queries, query_image, word_texts).tolist()
        primary = MemberExplanation(model.name, score, similarities, label="similarity", counts=False)
    else:
        primary = replace(members[0], attention=np.mean([member.attention for member in members], axis=0).tolist())
    boxes, sizes = query_image.features.boxes, query_image.features.sizes
    box = None
    if boxes is not None and cosines is not None:
        scale = get_calibration(image).compute_scale(model.scorer, text, query)
        [index] = select_regions(cosines, query_image.features.features, model.config.inputs.pooled_width or 0)
        box = boxes[0, index].tolist() if index is not None and scale(score) >= MATCH_CONFIDENCE else None
    return PairExplanation(
        image=query_image.label,
        caption=caption,
        score=score,
        words=word_texts,
        attention=primary.attention,
        boxes=None if boxes is None else boxes[0].tolist(),
        size=None if sizes is None else sizes[0].tolist(),
        members=members or [primary],
        cut=query_text.is_truncated,
        model=model.name,
        label=primary.label,
        counts=primary.counts,
        whole_query=primary.whole_query,
        from_members=not members or not uses_dual_encoder,
        terms=terms,
        box=box,
        source=query_image.source or queries.image_files,
    )


def _compute_zero_shot_attention(queries: QueryReader, query_image: QueryImage, words: Sequence[str]) -> Tensor:
    """Return a map [W, R] that compares each of `words`, encoded as a text, with each region of `query_image`.

    A dual encoder has no cross attention. Some regions are similar to every text, so the cosines of the word "thing"
    are subtracted as a baseline.
    """
    pooled = queries.read_caption_batch([f"a photo of a {word}." for word in ("thing", *words)]).pooled  # [1 + W, E]
    assert pooled is not None
    # [R, E]: the dimensions in the joint space.
    regions = query_image.features.features[0, :, : pooled.shape[1]].float()
    cosines = F.normalize(pooled, dim=-1) @ F.normalize(regions, dim=-1).T
    return (WORD_LOGIT_SCALE * (cosines[1:] - cosines[0])).softmax(-1)


def _aggregate_by_word(
    model_name: str, score: float, explanation: Explanation, words: Sequence[Word], token_count: int
) -> MemberExplanation:
    """Convert `explanation`, which has a row for each of `token_count` tokens, to one row for each of `words`."""
    if len(explanation.attention) != token_count or any(
        len(row) != 1 + token_count for row in explanation.weights.values()
    ):
        raise ItmError(
            f"{model_name} cannot be explained: for a caption of {token_count} tokens, its `explain` must return "
            f"{token_count} attention rows and {1 + token_count} weights for each label, got "
            f"{len(explanation.attention)} and {[len(row) for row in explanation.weights.values()]}."
        )
    marker_indices = sorted(set(range(token_count)).difference(*(word.token_indices for word in words)))
    reduce_tokens = torch.sum if explanation.regions_ask else torch.mean

    def to_node_weights(row: Tensor) -> NodeWeights:
        return NodeWeights(
            float(row[0]),
            [float(row[1:][word.token_indices].sum()) for word in words],
            float(row[1:][marker_indices].sum()),
        )

    return MemberExplanation(
        model_name,
        score,
        [reduce_tokens(explanation.attention[word.token_indices].float(), 0).tolist() for word in words],
        {label: to_node_weights(row.float()) for label, row in explanation.weights.items()},
        list(explanation.cells),
        [layer.float().tolist() for layer in explanation.paths],
        explanation.regions_ask,
        explanation.label,
        explanation.counts,
    )

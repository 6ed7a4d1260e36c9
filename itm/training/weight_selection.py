"""The likelihood of the positive pairs of `val` under a score, and the selection of term weights by it.

Recalls are discrete, and mostly noise on a small `val`. The likelihood is smooth, and detects much smaller gains.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.match.losses import MASK_VALUE
from itm.match.miners import select_hardest_negatives
from itm.training.positive_pairs import PositivePairs

NEGATIVE_CAPTION_COUNT, NEGATIVE_IMAGE_COUNT = 24, 8  # The hard negatives of each query.
MIN_GROUP_COUNT = 20  # With fewer images or groups in `val`, no gain is significant.
MIN_GAIN = 4.0  # In summed log-likelihood. If very few queries fail, any weight can overfit them.
PRIOR_STD = 5.0  # Of the Gaussian prior on the change of a weight.
OUTLIER_COUNT = 2  # The groups with the largest gains are excluded.
MAX_LOGIT_STD = 10  # The logits would otherwise diverge if no query fails.


def is_significant_improvement(losses: Tensor, baseline_losses: Tensor, groups: Tensor) -> bool:
    """Return whether `losses` [I] improve on `baseline_losses` by more than one standard error and `MIN_GAIN`."""
    distinct, group = groups.unique(return_inverse=True)
    if len(distinct) < MIN_GROUP_COUNT:
        return False
    gains = losses.new_zeros(len(distinct)).index_add(0, group, baseline_losses - losses).sort().values[:-OUTLIER_COUNT]
    return bool(gains.sum() > max(MIN_GAIN, gains.std() * len(gains) ** 0.5))


class Candidates:
    """The top-ranked items of each query by `mining_scores`, positive or negative, as a list of P pairs.

    `mining_scores` is [I, C + W]. The source's W negative captions are last, and each is a candidate for its image.
    A positive that is not top-ranked is excluded too. Otherwise the selection would be biased against those scores.
    """

    def __init__(self, mining_scores: Tensor, positive_pairs: PositivePairs) -> None:
        positive_mask, width = positive_pairs.full_mask, mining_scores.shape[1]
        caption_image_indices, wrong_caption_image_indices, self.groups = map(
            torch.from_numpy,
            (positive_pairs.caption_image_indices, positive_pairs.wrong_caption_image_indices, positive_pairs.group),
        )
        self.caption_image_indices, self.wrong_caption_image_indices, mining_scores = (
            caption_image_indices,
            wrong_caption_image_indices,
            mining_scores[:, : len(caption_image_indices)],
        )
        image, caption = (torch.arange(count) for count in mining_scores.shape)
        captions, images = select_hardest_negatives(
            mining_scores, positive_mask, NEGATIVE_CAPTION_COUNT, NEGATIVE_IMAGE_COUNT
        )
        self.negative_masks = ~positive_mask.gather(1, captions), ~positive_mask.T.gather(1, images)
        positive_scores, negative_scores = (
            mining_scores[caption_image_indices, caption],
            mining_scores.masked_fill(positive_mask, -torch.inf),
        )
        # [C] each: whether a positive pair is among the candidates of its image, and of its caption.
        self.is_candidate = (
            positive_scores >= _get_candidate_threshold(negative_scores, NEGATIVE_CAPTION_COUNT)[caption_image_indices],
            positive_scores >= _get_candidate_threshold(negative_scores.T, NEGATIVE_IMAGE_COUNT),
        )
        self.has_candidate = (
            torch.zeros(len(image)).index_add(0, caption_image_indices, self.is_candidate[0].float()) > 0
        )
        flat = [
            caption_image_indices * width + caption,
            wrong_caption_image_indices * width + torch.arange(len(caption_image_indices), width),
        ]
        flat += [image[:, None] * width + captions, images * width + caption[:, None]]
        pairs, pair_indices = torch.cat([x.flatten() for x in flat]).unique(return_inverse=True)
        self.rows, self.columns = pairs // width, pairs % width
        self.pair_indices = [
            x.view_as(y) for x, y in zip(pair_indices.split([x.numel() for x in flat]), flat, strict=True)
        ]

    def select_scores(self, scores: Tensor) -> Tensor:
        """Select the candidates' scores [P] from `scores` [I, C + W]."""
        return scores[self.rows, self.columns]

    def compute_losses(self, logits: Tensor) -> Tensor:
        """Map `logits` [P] to each image's i2t cross-entropy plus the mean t2i cross-entropy of its captions, [I].

        Each negative caption that the source states adds a binary cross-entropy against the image's positives.
        """
        positive_scores, stated_negative_scores, *mined_scores = (
            logits.index_select(0, pair_indices.flatten()).view_as(pair_indices) for pair_indices in self.pair_indices
        )
        captions, images = (
            x.masked_fill(~w, MASK_VALUE).logsumexp(1) for x, w in zip(mined_scores, self.negative_masks, strict=True)
        )
        positive_logits, counts = (
            positive_scores.masked_fill(~self.is_candidate[0], MASK_VALUE),
            self.caption_image_indices.bincount(),
        )
        best = torch.zeros_like(captions).scatter_reduce(
            0, self.caption_image_indices, positive_logits.detach(), "amax", include_self=False
        )
        positive_logits = (
            best
            + torch.zeros_like(best)
            .index_add(0, self.caption_image_indices, (positive_logits - best[self.caption_image_indices]).exp())
            .log()
        )
        chance_loss = math.log(len(positive_logits))  # The loss of a query whose positive was excluded.
        by_caption = (
            F.softplus(images - positive_scores).where(self.is_candidate[1], chance_loss)
            / counts[self.caption_image_indices]
        )
        mean = torch.zeros_like(best).index_add(0, self.caption_image_indices, positive_scores) / counts
        losses = (
            F.softplus(captions - positive_logits)
            .where(self.has_candidate, chance_loss)
            .index_add(0, self.caption_image_indices, by_caption)
        )
        return losses.index_add(
            0,
            self.wrong_caption_image_indices,
            F.softplus(stated_negative_scores - mean[self.wrong_caption_image_indices]),
        )

    @torch.enable_grad()
    def fit(self, terms: Mapping[str, Tensor], weights: Mapping[str, float], free: Collection[str] = ()) -> "Fit":
        """Find the most likely non-negative values of the `free` weights. Each of `terms` is [P]."""
        term_matrix = torch.stack([terms[name] - terms[name].mean() for name in weights], dim=1).double()
        start = torch.tensor(list(weights.values()), dtype=torch.float64)
        is_free = torch.tensor([name in free for name in weights])
        roots, scale_logit = start.clamp_min(0.05).sqrt().requires_grad_(), start.new_tensor(-1).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [roots, scale_logit], max_iter=40, tolerance_change=1e-7, line_search_fn="strong_wolfe"
        )

        def compute_losses() -> Tensor:
            scores = term_matrix @ roots.square().where(is_free, start)
            return self.compute_losses(
                scores * (scores.square().mean() + 1e-12).rsqrt() * MAX_LOGIT_STD * scale_logit.sigmoid()
            )

        def compute_gradients() -> Tensor:
            optimizer.zero_grad()
            prior = ((roots.square() - start) * is_free / PRIOR_STD).square().sum() / 2
            (loss := compute_losses().mean() + prior / len(self.groups)).backward()
            return loss.detach()

        optimizer.step(compute_gradients)
        fitted_weights = roots.detach().square().round(decimals=3).where(is_free, start)
        return Fit(dict(zip(weights, fitted_weights.tolist(), strict=True)), compute_losses().detach())


def _get_candidate_threshold(negative_scores: Tensor, count: int) -> Tensor:
    """Return the highest of each row's `negative_scores` that is not among its `count` hardest."""
    return F.pad(negative_scores, (0, count + 1), value=-torch.inf).topk(count + 1).values[:, -1]


@dataclass(frozen=True)
class Fit:
    weights: dict[str, float]
    losses: Tensor  # [I]

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def select_weights(
    candidates: Candidates, terms: Mapping[str, Tensor], start: Mapping[str, float], free: Collection[str]
) -> dict[str, float]:
    """Fit the `free` weights by greedy forward selection, while the improvement is significant."""
    best, selected = candidates.fit(terms, start), []  # type: ignore[var-annotated]
    while fits := {
        name: candidates.fit(terms, best.weights, [*selected, name]) for name in free if name not in selected
    }:
        significant_fits = {
            name: fit
            for name, fit in fits.items()
            if is_significant_improvement(fit.losses, best.losses, candidates.groups)
        }
        if not significant_fits:
            break
        selected.append(min(significant_fits, key=lambda name: significant_fits[name].loss))
        best = significant_fits[selected[-1]]
    return best.weights

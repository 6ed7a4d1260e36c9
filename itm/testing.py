"""Checks that a matcher follows the rules on which training, evaluation and search rely."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from itm.config import Overrides, build_settings, check_keys, to_json_dict
from itm.errors import ItmError
from itm.match import CaptionBatch, Encoded, ImageBatch, InputSpec, Matcher, PairScorer
from itm.match.composition import ComposableScorer, ComposedMatcher

__all__ = ["MatcherCheckError", "check_matcher"]

DEFAULT_INPUTS = InputSpec(regions=36, region_width=64, boxes=True, token_width=48)
IMAGE_COUNT = 3
CAPTION_LENGTHS = (7, 7, 3, 12)  # The first two form a batch without padding.
PADDING_LENGTH = 5
WEIGHT_NOISE_STD = 0.02  # A layer that is initialized to zero would hide everything before it.
SPREAD_TOLERANCE, ROUNDING_TOLERANCE = 1e-3, 1e-5  # Relative to the range and to the magnitude of the logits.
LOCKSTEP_TIMEOUT_SECONDS = 2.0  # It expires if the matcher holds a lock.

_PADDING_HINT = "Exclude padding with `captions.mask()` and `Encoded.mask`, and do not count tokens with `lengths`."
_BATCH_HINT = "Do not reduce over the images or captions of a batch, and return all state in `Encoded`."
_THREAD_HINT = "Do not keep state in the module, in globals or in thread-local variables while scoring."


class MatcherCheckError(ItmError, AssertionError):
    """A matcher breaks one of the rules."""


def check_matcher(cls: type[PairScorer], settings: Overrides | None = None, inputs: InputSpec = DEFAULT_INPUTS) -> None:
    """Raise `MatcherCheckError` if a score of `cls` depends on padding, on its batch or on the calling thread.

    `cls` is a subclass of `Matcher` or `ComposableScorer`, and `settings` are values for the fields of its `Settings`.
    It is run in evaluation mode on the CPU, on random features with the shapes in `inputs`.
    """
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        matcher = _build_matcher(cls, settings or {}, inputs)
        sample = _Sample.from_inputs(inputs)
        matcher.prime([_Sample.from_inputs(inputs, 32, CAPTION_LENGTHS * 16).to_training_batch()])
        with torch.no_grad():
            for parameter in matcher.parameters():
                parameter.add_(WEIGHT_NOISE_STD * torch.randn_like(parameter))
            _Checker(cls.__name__, matcher.eval(), sample).run_checks()


def _build_matcher(cls: type[PairScorer], overrides: Overrides, inputs: InputSpec) -> Matcher:
    if not (isinstance(cls, type) and issubclass(cls, Matcher | ComposableScorer)):
        raise ItmError(f"check_matcher expects a subclass of Matcher or ComposableScorer, got {cls!r}.")
    check_keys(overrides, cls.Settings)
    settings: Any = build_settings(cls.Settings, overrides)
    inputs = replace(inputs, boxes=inputs.boxes and cls.wants_boxes(settings))
    scorer = cls(settings, inputs)
    if isinstance(scorer, Matcher):
        return scorer
    encoder_class = scorer.paper_encoder
    return ComposedMatcher(
        encoder_class(build_settings(encoder_class.Settings, to_json_dict(settings)), inputs), scorer
    )


@dataclass(frozen=True)
class _Sample:
    """Random features, in the dtypes of a store."""

    images: ImageBatch
    tokens: Sequence[Tensor]  # One tensor for each caption.
    pooled_captions: Tensor | None

    @classmethod
    def from_inputs(
        cls, inputs: InputSpec, image_count: int = IMAGE_COUNT, lengths: Sequence[int] = CAPTION_LENGTHS
    ) -> "_Sample":
        def sample_pooled(row_count: int) -> Tensor | None:
            return torch.randn(row_count, inputs.pooled_width) if inputs.pooled_width else None

        features = torch.randn(image_count, inputs.regions, inputs.region_width).half()
        sizes = torch.randint(200, 600, (image_count, 2))
        corners = torch.rand(image_count, inputs.regions, 2, 2).sort(dim=2).values * sizes[:, None, None]
        images = ImageBatch(features, corners.flatten(2), sizes) if inputs.boxes else ImageBatch(features)
        shape = (sum(lengths),) if inputs.vocabulary else (sum(lengths), inputs.token_width)
        tokens = torch.randint(1, inputs.vocabulary, shape) if inputs.vocabulary else torch.randn(shape).half()
        images = replace(images, pooled=sample_pooled(image_count))
        return cls(images, tokens.split(list(lengths)), sample_pooled(len(lengths)))

    def select_images(self, indices: Sequence[int]) -> ImageBatch:
        return self.images.map_tensors(lambda tensor: tensor[list(indices)])

    def select_captions(self, indices: Sequence[int], padding_length: int = 0) -> CaptionBatch:
        """Return the captions at `indices`. `padding_length` adds padding and filler rows, as CUDA graphs do."""
        tokens = [self.tokens[index] for index in indices]
        pooled = None if self.pooled_captions is None else self.pooled_captions[list(indices)]
        captions = CaptionBatch(torch.cat(tokens), torch.tensor(list(map(len, tokens))), pooled)
        filler = torch.ones_like(tokens[0][:1]).expand(padding_length, *tokens[0].shape[1:])
        return replace(
            captions,
            tokens=torch.cat([*tokens, filler]),
            lengths=captions.lengths + padding_length,
            valid_mask=F.pad(captions.mask(), (0, padding_length)),
        )

    def to_training_batch(self) -> tuple[ImageBatch, CaptionBatch, Tensor]:
        image_indices = torch.arange(len(self.tokens)) % len(self.images.features)
        return self.images, self.select_captions(range(len(self.tokens))), image_indices


class _Checker:
    """Compares the logits of each way of calling `matcher` with those of each pair encoded and scored alone."""

    def __init__(self, name: str, matcher: Matcher, sample: _Sample) -> None:
        self.name, self.matcher, self.sample = name, matcher, sample
        self.all_images, self.all_captions = range(IMAGE_COUNT), range(len(CAPTION_LENGTHS))
        self.expected = self._score_separately()
        spread, magnitude = float(self.expected.max() - self.expected.min()), float(self.expected.abs().max())
        if not (self.expected.isfinite().all() and spread):
            raise MatcherCheckError(f"The scores of {name} must be finite and differ between pairs: {self.expected}.")
        self.tolerance = SPREAD_TOLERANCE * spread + ROUNDING_TOLERANCE * magnitude

    def run_checks(self) -> None:
        """Run the checks in an order in which each adds one variable, so that the first failure names the cause."""
        images, captions, unpadded = self.all_images, self.all_captions, range(2)
        self._check("earlier calls or random numbers", "Disable noise in evaluation mode.", self._score_separately)
        self._check("padding", _PADDING_HINT, lambda: self._score_separately(PADDING_LENGTH))
        self._check("the batch", _BATCH_HINT, lambda: self._score_together(images, unpadded))
        self._check("the batch", _BATCH_HINT, self._score_after_other_batch)
        self._check("padding", _PADDING_HINT, lambda: self._score_together(images, captions))
        self._check("padding", "Accept an `Encoded.mask` of None, which means no padding.", self._score_without_masks)
        layout_hint = "Broadcast the leading dimensions: [P] with [P], [I, 1] with [1, C], and [1, I] with [C, 1]."
        self._check("the layout of the batch", layout_hint, self._score_listed_pairs)
        self._check("the layout of the batch", layout_hint, self._score_transposed)
        self._check("the thread", _THREAD_HINT, self._score_on_new_thread)
        self._check("the thread", _THREAD_HINT, self._score_concurrently)

    def _check(self, cause: str, hint: str, compute_logits: Callable[[], Tensor]) -> None:
        """Compare the result of `compute_logits`, [I, C'], with the expected logits of the first C' captions."""
        try:
            actual = compute_logits()
        except MatcherCheckError:
            raise
        except Exception as error:
            raise MatcherCheckError(f"{self.name} depends on {cause}: it raised {error!r}. {hint}") from error
        expected = self.expected[:, : actual.shape[1]]
        errors = (actual - expected).abs().nan_to_num(torch.inf).flatten()
        if errors[index := errors.argmax()] > self.tolerance:
            raise MatcherCheckError(
                f"{self.name} depends on {cause}: a score changed from {expected.flatten()[index]:.6g} "
                f"to {actual.flatten()[index]:.6g}. {hint}"
            )

    def _encode(
        self, image_indices: Sequence[int], caption_indices: Sequence[int], padding_length: int = 0
    ) -> tuple[Encoded, Encoded]:
        images = self.matcher.encode_images(self.sample.select_images(image_indices))
        return images, self.matcher.encode_captions(self.sample.select_captions(caption_indices, padding_length))

    def _score(self, images: Encoded, captions: Encoded) -> Tensor:
        with torch.no_grad():  # The mode is thread-local.
            logits: Tensor = self.matcher(images, captions).logits
        shape = torch.broadcast_shapes(images.whole.shape[:-1], captions.whole.shape[:-1])
        if (logits.shape, logits.dtype) != (shape, torch.float32):
            raise MatcherCheckError(
                f"The scores of {self.name} must be torch.float32 with the broadcast shape {list(shape)}, "
                f"got {logits.dtype} with the shape {list(logits.shape)}."
            )
        return logits

    def _score_separately(self, padding_length: int = 0) -> Tensor:
        pairs = (self._encode([i], [c], padding_length) for i in self.all_images for c in self.all_captions)
        return torch.cat([self._score(*pair) for pair in pairs]).view(IMAGE_COUNT, -1)

    def _score_together(self, image_indices: Sequence[int], caption_indices: Sequence[int]) -> Tensor:
        images, captions = self._encode(image_indices, caption_indices)
        return self._score(images[:, None], captions[None])

    def _score_after_other_batch(self) -> Tensor:
        images, captions = self._encode(self.all_images, [0, 1])
        self._encode(self.all_images[::-1], [1, 0])
        return self._score(images[:, None], captions[None])

    def _score_without_masks(self) -> Tensor:
        images, captions = (Encoded.concatenate([x], len(x)) for x in self._encode(self.all_images, [0, 1]))
        return self._score(images[:, None], captions[None])

    def _score_listed_pairs(self) -> Tensor:
        images, captions = self._encode(self.all_images, self.all_captions)
        pairs = torch.cartesian_prod(torch.arange(len(images)), torch.arange(len(captions)))
        return self._score(images[pairs[:, 0]], captions[pairs[:, 1]]).view(IMAGE_COUNT, -1)

    def _score_transposed(self) -> Tensor:
        images, captions = self._encode(self.all_images, self.all_captions)
        return self._score(images[None], captions[:, None]).T

    def _score_on_new_thread(self) -> Tensor:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(self._score_together), self.all_images, self.all_captions).result()

    def _score_concurrently(self) -> Tensor:
        """Score two different blocks on two threads in lockstep, so that a race on shared state always occurs."""
        barrier = threading.Barrier(2, timeout=LOCKSTEP_TIMEOUT_SECONDS)

        def score_block(images: Encoded, captions: Encoded) -> Tensor:
            try:
                with _Lockstep(barrier):
                    return self._score(images[:, None], captions[None])
            finally:
                barrier.abort()

        blocks = self._encode(self.all_images, [0]), self._encode(self.all_images[::-1], [1])
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(score_block, *zip(*blocks, strict=True))
        return torch.cat([first, second.flip(0)], dim=1)


class _Lockstep(TorchFunctionMode):
    """Waits for the other thread at `barrier` before each torch operation, until the barrier is broken."""

    def __init__(self, barrier: threading.Barrier) -> None:
        super().__init__()
        self.barrier = barrier

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with suppress(threading.BrokenBarrierError):
            self.barrier.wait()
        return function(*args, **(kwargs or {}))

"""`check_matcher` accepts correct matchers, and names the rule that an incorrect one breaks."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from itm import ItmError
from itm.match import Encoded, InputSpec, Matcher
from itm.match.registry import MATCHERS
from itm.testing import DEFAULT_INPUTS, MatcherCheckError, check_matcher
from tests.library.documentation import read_code_blocks

WORD_ID_INPUTS = InputSpec(regions=12, region_width=16, boxes=False, vocabulary=50)


@pytest.mark.parametrize("inputs", [DEFAULT_INPUTS, WORD_ID_INPUTS], ids=["token_states", "word_ids"])
@pytest.mark.parametrize("name", MATCHERS)
def test_check_matcher_accepts_built_in_models(name, inputs):
    assert check_matcher(MATCHERS[name], inputs=inputs) is None


@pytest.mark.parametrize("inputs", [DEFAULT_INPUTS, WORD_ID_INPUTS], ids=["token_states", "word_ids"])
@pytest.mark.parametrize("class_name", ["BestRegion", "NodePool"])
def test_check_matcher_accepts_documented_matchers(class_name, inputs):
    namespace = {}
    exec(*(code for code in read_code_blocks("extending.md", "python") if f"class {class_name}" in code), namespace)
    assert check_matcher(namespace[class_name], {"width": 32}, inputs) is None


class Correct(Matcher):
    def __init__(self, settings, inputs):
        super().__init__(settings, inputs)
        self.regions, self.words = nn.Linear(inputs.region_width, 8), nn.Linear(inputs.token_width, 8)

    def encode_images(self, images):
        parts = normalize(self.regions(images.features.float()), dim=-1)
        return Encoded(parts, parts.mean(1))

    def encode_captions(self, captions):
        parts = captions.pad(normalize(self.words(captions.tokens.float()), dim=-1))
        return Encoded(parts, normalize(parts.sum(1), dim=-1), mask=captions.mask(), lengths=captions.lengths)

    def score_pairs(self, images, captions):
        return (captions.parts @ images.parts.mT).amax(-1).sum(-1) + (images.whole * captions.whole).sum(-1)


class UnmaskedMean(Correct):
    def score_pairs(self, images, captions):
        return (captions.parts @ images.parts.mT).amax(-1).mean(-1)


class DividesByLengths(Correct):
    def score_pairs(self, images, captions):
        return super().score_pairs(images, captions) / captions.lengths


class RequiresMask(Correct):
    def score_pairs(self, images, captions):
        return super().score_pairs(images, captions) / captions.mask.sum(-1)


class ZeroInitializedUnmaskedMean(Correct):
    def __init__(self, settings, inputs):
        super().__init__(settings, inputs)
        self.scale = nn.Parameter(torch.zeros(()))

    def score_pairs(self, images, captions):
        return super().score_pairs(images, captions) + self.scale * captions.parts.abs().sum(-1).mean(-1)


class SubtractsBatchMean(Correct):
    def encode_images(self, images):
        encoded = super().encode_images(images)
        return replace(encoded, whole=encoded.whole - 0.5 * encoded.whole.mean(0))


class NormalizesOverPairs(Correct):
    def score_pairs(self, images, captions):
        scores = super().score_pairs(images, captions)
        return scores - 0.1 * scores.max()


class StoresLastBatch(Correct):
    def encode_captions(self, captions):
        self.last_captions = super().encode_captions(captions)
        return self.last_captions

    def score_pairs(self, images, captions):
        return (images.whole * self.last_captions.whole).sum(-1)


class StoresAttention(Correct):
    def score_pairs(self, images, captions):
        self.cosines = captions.parts @ images.parts.mT
        global_scores = (images.whole * captions.whole).sum(-1)
        return global_scores + self.cosines.amax(-1).sum(-1)


class StoresAttentionUnderLock(StoresAttention):
    lock = threading.Lock()

    def score_pairs(self, images, captions):
        with self.lock:
            return super().score_pairs(images, captions)


class ReadsThreadLocal(Correct):
    def __init__(self, settings, inputs):
        super().__init__(settings, inputs)
        self.local = threading.local()
        self.local.scale = 2

    def score_pairs(self, images, captions):
        return getattr(self.local, "scale", 1) * super().score_pairs(images, captions)


class AlwaysDropsOut(Correct):
    def encode_images(self, images):
        return super().encode_images(replace(images, features=nn.functional.dropout(images.features)))


class ReturnsColumn(Correct):
    def score_pairs(self, images, captions):
        return super().score_pairs(images, captions)[..., None]


class ReturnsConstant(Correct):
    def score_pairs(self, images, captions):
        return 0 * super().score_pairs(images, captions)


@pytest.mark.parametrize(
    ("matcher_class", "expected_message"),
    [
        (UnmaskedMean, "depends on padding"),
        (DividesByLengths, "depends on padding"),
        (RequiresMask, "mask` of None"),
        (ZeroInitializedUnmaskedMean, "depends on padding"),
        (SubtractsBatchMean, "depends on the batch"),
        (NormalizesOverPairs, "depends on the batch"),
        (StoresLastBatch, "depends on the batch"),
        (StoresAttention, "depends on the thread"),
        (ReadsThreadLocal, "depends on the thread"),
        (AlwaysDropsOut, "random numbers"),
        (ReturnsColumn, r"shape \[1\], got torch.float32 with the shape \[1, 1\]"),
        (ReturnsConstant, "differ between pairs"),
    ],
)
def test_check_matcher_names_broken_rule(matcher_class, expected_message):
    with pytest.raises(MatcherCheckError, match=expected_message):
        check_matcher(matcher_class)


@pytest.mark.parametrize("matcher_class", [Correct, StoresAttentionUnderLock])
def test_check_matcher_accepts_correct_matcher_and_preserves_random_state(matcher_class):
    random_state = torch.get_rng_state()
    check_matcher(matcher_class)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_check_matcher_rejects_invalid_arguments():
    with pytest.raises(ItmError, match="expects a subclass of Matcher"):
        check_matcher(nn.Linear)
    with pytest.raises(ItmError, match="Unknown setting 'depth'"):
        check_matcher(Correct, {"depth": 2})

import pytest
import torch

from itm.evaluation.relevance import Relevance
from itm.match import CaptionBatch, ImageBatch, InputSpec
from itm.match.functional import l2_normalize
from tests.match.samples import build_sum


def sample_pairs(count):
    """Sample `count` pairs whose two modalities are noisy, offset projections of six latent values."""
    to_regions, to_tokens = torch.randn(2, 6, 20, generator=torch.Generator().manual_seed(0))
    hidden = torch.randn(count, 1, 6)
    regions, tokens = (5 + hidden @ view + torch.randn(count, 3, 20) for view in (to_regions, to_tokens))
    return ImageBatch(regions), CaptionBatch(tokens.flatten(0, 1), torch.full((count,), 3)), torch.arange(count)


def build_sgr(fast=True, **settings):
    return build_sum(
        "sgr", InputSpec(3, 20, False, 20), fast, width=16, node_width=4, **settings
    ).get_trainable_matcher()


DATA_INITIALIZED_SETTINGS = [{}, {"fast": False, "towers": True}]


@pytest.mark.parametrize("settings", DATA_INITIALIZED_SETTINGS)
def test_data_initialized_model_retrieves_new_pairs_before_training(settings):
    matcher = build_sgr(**settings)
    matcher.prime([sample_pairs(100), sample_pairs(200)])
    image_batch, captions, image_indices = sample_pairs(50)
    images, texts = matcher.eval().encode_images(image_batch), matcher.encode_captions(captions)
    assert Relevance(image_indices).compute_metrics((images.whole @ texts.whole.T).detach())["t2i"]["r1"] > 80


@pytest.mark.parametrize("settings", [*DATA_INITIALIZED_SETTINGS, {"fast": False, "encoder_loss": True}])
def test_initialization_from_identical_images_gives_finite_weights(settings):
    matcher, (image_batch, captions, image_indices) = build_sgr(**settings), sample_pairs(2)
    matcher.prime([(image_batch.map_tensors(torch.ones_like), captions, image_indices)])
    assert all(tensor.isfinite().all() for tensor in matcher.state_dict().values())


@pytest.mark.parametrize(("settings", "lower", "upper"), [({}, -0.1, 0.1), ({"standardise": False}, 0.7, 1)])
def test_paper_encoder_starts_with_distinct_regions_by_default(settings, lower, upper):
    matcher = build_sgr(fast=False, **settings)
    matcher.prime([sample_pairs(200)])
    regions = matcher.encode_images(sample_pairs(50)[0]).parts.flatten(0, 1)
    assert lower < (regions @ regions.T).mean() < upper


@pytest.mark.parametrize("settings", DATA_INITIALIZED_SETTINGS)
def test_untrained_towers_have_low_recall_without_cca_initialization(settings):
    matcher = build_sgr(**settings, cca_start=False)
    matcher.prime([sample_pairs(300)])
    image_batch, captions, image_indices = sample_pairs(50)
    images, texts = matcher.eval().encode_images(image_batch), matcher.encode_captions(captions)
    assert Relevance(image_indices).compute_metrics((images.whole @ texts.whole.T).detach())["t2i"]["r1"] < 30


@pytest.mark.parametrize("name", ["sgr", "saf", "dmrsn"])
@torch.no_grad()
def test_cosine_initialization_correlates_scores_with_global_plus_word_cosines(name):
    torch.manual_seed(0)
    settings = {"width": 64, "node_width": 8, "queries": "words", "towers": True, "cosine_start": True}
    matcher = build_sum(name, InputSpec(3, 20, False, 20), **settings).get_trainable_matcher()
    matcher.prime([sample_pairs(300)])
    image_batch, captions, _ = sample_pairs(20)
    images, texts = matcher.eval().encode_images(image_batch)[:, None], matcher.encode_captions(captions)[None]
    attended = l2_normalize(matcher.scorer.nodes.compute_attention(texts, images) @ images.parts)
    expected = (images.whole * texts.whole).sum(-1) + ((attended * texts.parts).sum(-1) * texts.weights).sum(-1)
    actual = matcher(images, texts).logits
    assert torch.corrcoef(torch.stack([x[expected > 0] for x in (actual, expected)]))[0, 1] > 0.9

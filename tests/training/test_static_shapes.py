"""A step on a padded batch, as a CUDA graph records it, equals the eager step."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.runs.config import TrainSettings
from itm.training.cuda_graphs import GraphTrainer
from itm.training.sampler import TrainingBatch
from itm.training.static_shapes import get_shape_key, pad_batch
from itm.training.trainer import Trainer
from tests.match.samples import (
    FAST,
    HINGE,
    INFO_NCE,
    INPUTS,
    ON_TOWERS,
    PAPERS,
    build_batch,
    build_matcher,
    build_targets,
)

LENGTHS = [12, 9, 9, 8, 5, 4, 3, 1, 6]  # The last caption is an explicit negative.
TARGETS = build_targets(torch.tensor([0, 1, 2, 3, 4, 5, 0, 1]), paired_positive_indices=torch.tensor([2]))
ARGUMENTS = TrainSettings(), DeviceConfig(torch.device("cpu")), ProcessGroup()
BASELINES = [("scan", {}), ("rcar", {}), ("vse", {}), ("vse", {"fast": True})]


@pytest.mark.parametrize("vocabulary", [0, 9])
@pytest.mark.parametrize(("name", "settings"), PAPERS + ON_TOWERS + FAST + BASELINES)
def test_padded_step_equals_the_eager_step(name, settings, vocabulary):
    matcher = build_matcher(name, replace(INPUTS, vocabulary=vocabulary), word_noise=0, region_noise=0, **settings)
    objective = INFO_NCE if settings.keys() & {"fast", "towers"} else HINGE
    batch = TrainingBatch(*build_batch(6, LENGTHS, vocabulary), TARGETS)
    initial_state = {key: tensor.clone() for key, tensor in matcher.state_dict().items()}
    eager_trainer = Trainer(matcher, objective, *ARGUMENTS)
    expected_losses = eager_trainer.compute_gradients(batch, warm_up=False) * 8
    expected = [torch.zeros_like(p) if p.grad is None else p.grad for p in eager_trainer.parameters.values()]
    matcher.load_state_dict(initial_state)
    trainer, padded = GraphTrainer(matcher, objective, *ARGUMENTS, compiles=False), pad_batch(batch, matcher)
    trainer.check_padding(batch, padded)
    assert_close(trainer.run_static_step(padded, warm_up=False)[0], expected_losses)
    assert_close(trainer.gradients, expected, atol=1e-6, rtol=1e-5)


def test_batches_of_similar_lengths_share_a_shape():
    matcher = build_matcher("sgr")
    batches = [build_batch(6, lengths) for lengths in (LENGTHS, [15, 8, 8, 8, 7, 7, 2, 2, 1], [16, *LENGTHS[1:]])]
    first, second, third = (get_shape_key(pad_batch(TrainingBatch(*batch, TARGETS), matcher)) for batch in batches)
    assert first == second != third


def test_matcher_that_depends_on_padding_trains_without_graphs(caplog):
    matcher, batch = build_matcher("sgr", shortlists=False), TrainingBatch(*build_batch(6, LENGTHS), TARGETS)
    encode = matcher.encode_captions
    matcher.encode_captions = lambda captions: encode(replace(captions, tokens=captions.tokens * len(captions.tokens)))
    trainer = GraphTrainer(matcher, HINGE, *ARGUMENTS, compiles=False)
    for _ in range(2):
        expected = Trainer(matcher, HINGE, *ARGUMENTS).compute_gradients(batch, warm_up=False)
        assert_close(trainer.compute_gradients(batch, warm_up=False), expected)
    assert caplog.text.count("padding the captions changes") == 1


class FakeRecorder:
    """Replays by calling the step again. With `is_faulty`, it returns the captured result, like a stale graph."""

    def __init__(self, is_faulty):
        self.is_faulty, self.capture_count = is_faulty, 0

    def run_eagerly(self, step, may_synchronize):
        return step()

    def capture_step(self, step):
        self.capture_count += 1
        stale_result = step() if self.is_faulty else None
        return lambda: stale_result or step()


@pytest.mark.parametrize("is_faulty", [False, True])
def test_graph_is_used_only_if_its_replay_matches_the_eager_step(is_faulty, caplog):
    eager_trainer = Trainer(build_matcher("dmrsn"), HINGE, *ARGUMENTS)
    trainer = GraphTrainer(build_matcher("dmrsn"), HINGE, *ARGUMENTS, compiles=False)
    trainer.recorder = FakeRecorder(is_faulty)
    for seed in range(4):
        losses = [
            x.run_step(TrainingBatch(*build_batch(6, LENGTHS, seed=seed), TARGETS), 1e-9, False)
            for x in (trainer, eager_trainer)
        ]
        assert_close(*losses, atol=1e-6, rtol=1e-5)
    assert (trainer.is_enabled, trainer.recorder.capture_count) == (not is_faulty, 1)
    assert caplog.text.count("differ from the eager ones") == is_faulty
    if not is_faulty:  # Verification leaves no trace in the batch norms.
        assert_close(
            dict(trainer.matcher.named_buffers()), dict(eager_trainer.matcher.named_buffers()), atol=1e-6, rtol=0
        )

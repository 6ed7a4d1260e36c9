"""The optimized paths of `itm.match.execution` equal the unoptimized models."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from itm.match import Matcher
from itm.match.execution import cpu, cpu_layers
from itm.match.execution.blocks import Blocks, compute_group_sizes
from itm.match.execution.compilation import INDUCTOR_OPTIONS, ScorerAccelerator, align_length
from itm.match.registry import MATCHERS
from tests.match.samples import (
    INPUTS,
    ON_TOWERS,
    PAPERS,
    build_batch,
    build_model,
    compute_gradients,
    encode_batch,
    score_all_pairs,
    to_float32,
)

SCORERS = [*PAPERS, ON_TOWERS[3], ("scan", {}), ("scan", {"pooling": "logsumexp"}), ("rcar", {"queries": "regions"})]


def test_matcher_has_at_most_twelve_methods():
    inherited = set(dir(torch.nn.Module)) - {"forward"}
    methods = [
        name for name in dir(Matcher) if name not in inherited and name.islower() and callable(getattr(Matcher, name))
    ]
    assert "forward" in methods and len(methods) <= 12


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("name", MATCHERS)
def test_pair_scorer_compiles_as_one_graph(name, has_gradients):
    torch.compiler.reset()
    model = build_model(name, word_noise=0, region_noise=0).train(has_gradients)
    with torch.set_grad_enabled(has_gradients):
        images, captions = (x.map_tensors(torch.Tensor.detach) for x in encode_batch(model, *build_batch()))
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_close(compiled(images[:, None], captions[None]), model(images[:, None], captions[None]))


@pytest.mark.parametrize(("name", "settings"), SCORERS)
def test_aligned_scorer_equals_the_unaligned_scorer(name, settings):
    model, weights = build_model(name, word_noise=0, **settings).train(), torch.randn(4, 5)
    expected = score_all_pairs(model, *encode_batch(model, *build_batch()))
    with ScorerAccelerator(model, compiles=False).activate():
        actual = score_all_pairs(model, *encode_batch(model, *build_batch()))
    assert_close(actual, expected)
    assert_close(*(compute_gradients(model, (scores * weights).sum()) for scores in (actual, expected)))


@pytest.mark.parametrize("name", ["sgr", "saf", "dmrsn"])
def test_compiled_scorer_equals_eager_and_compiles_once_for_all_shapes(name, caplog):
    torch.compiler.reset()
    model = build_model(name).train()
    accelerator = ScorerAccelerator(model, compiles=True, backend="eager")
    for index, inputs in enumerate([build_batch(), build_batch(images=3, lengths=[20, 9])]):
        expected = score_all_pairs(model, *encode_batch(model, *inputs))
        with accelerator.activate(), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = score_all_pairs(model, *encode_batch(model, *inputs))
        assert_close(actual, expected)
        assert_close(compute_gradients(model, actual.sum()), compute_gradients(model, expected.sum()))
    assert not [record for record in caplog.records if record.name == "itm"]


def test_miscompiled_scorer_falls_back_with_one_warning(caplog):
    def negate_outputs(graph, _):
        return lambda *inputs: [-output for output in graph(*inputs)]

    torch.compiler.reset()
    model = build_model("sgr")
    pair = encode_batch(model, *build_batch())
    with (
        ScorerAccelerator(model, compiles=True, backend=negate_outputs).activate(),
        caplog.at_level(logging.WARNING, "itm"),
    ):
        scores = [score_all_pairs(model, *pair) for _ in range(2)]
    assert_close(scores, [score_all_pairs(model, *pair)] * 2)
    assert caplog.text.count("differ from the plain module") == 1


@pytest.mark.parametrize("chunk_rows", [1, 70, 10_000])
@pytest.mark.parametrize(("name", "settings"), [*PAPERS, ON_TOWERS[1]])
def test_cpu_layers_equal_the_default_layers(name, settings, chunk_rows, monkeypatch):
    monkeypatch.setattr(cpu_layers, "MAX_CHUNK_ROWS", chunk_rows)
    model, inputs, weights, results = build_model(name, **settings), build_batch(images=9), torch.randn(9, 5), []
    for _ in range(2):
        scores = Blocks().score_all_pairs(model, *encode_batch(model, *inputs))
        with torch.no_grad():
            inference_scores = Blocks().score_all_pairs(model, *encode_batch(model, *inputs))
        results.append((scores, inference_scores, compute_gradients(model, (scores * weights).sum())))
        cpu_layers.replace_cpu_layers(model, torch.device("cpu"))
    assert_close(*results, atol=1e-6, rtol=1e-5)


def test_align_length_reserves_an_index_for_the_global_node_of_queries():
    assert [align_length(length, is_query=True) for length in (1, 7, 8, 36)] == [7, 7, 15, 39]
    assert [align_length(length, is_query=False) for length in (1, 8, 36)] == [8, 8, 40]


@pytest.mark.parametrize(("name", "settings"), [*SCORERS, ("sgr", {"fast": True})])
@torch.inference_mode()
def test_onednn_matmul_gives_the_same_scores(name, settings, monkeypatch):
    model = build_model(name, replace(INPUTS, vocabulary=9), **settings).float()
    pair, scores = encode_batch(model, *to_float32(*build_batch(vocabulary=9))), []
    monkeypatch.setattr(cpu, "MIN_ONEDNN_ROWS", 1)
    monkeypatch.setattr(cpu, "HAS_BFLOAT16", True)
    for uses_onednn in (False, torch.backends.mkldnn.is_available()):
        monkeypatch.setattr(cpu, "ONEDNN_IS_FASTER", uses_onednn)
        with torch.profiler.profile(acc_events=True) as profile:
            scores.append(Blocks().score_all_pairs(model, *pair))
        assert any("mkldnn::" in event.name for event in profile.events()) == (uses_onednn and name != "scan")
    assert_close(*scores)


@pytest.mark.parametrize("shape", [(1, 5), (3, 1, 5), (1, 3, 4, 5), (2, 3, 4, 5)])
@torch.no_grad()
def test_thin_bfloat16_matmul_equals_float32(shape):
    torch.manual_seed(0)
    a, b = torch.rand(shape).bfloat16(), torch.randn(2, 3, 5, 8).bfloat16()
    assert_close(cpu.compute_matmul(a, b).float(), a.float() @ b.float(), atol=0.03, rtol=0.01)


def test_group_sizes_separate_a_long_caption_from_many_short_ones():
    assert compute_group_sizes([40] + [10] * 200, 1600) == [10, 160, 31]


def test_inductor_accepts_the_compilation_options():
    compiled = torch.compile(torch.relu, options=INDUCTOR_OPTIONS)
    assert callable(compiled)
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        torch.compile(torch.relu, options={**INDUCTOR_OPTIONS, "triton.unknown": False})

import threading

import pytest
import torch

from itm.match.execution.threads import map_blocks


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_map_blocks_runs_single_threaded_workers_in_the_callers_grad_and_autocast_modes(mode):
    weight, thread_states, original_thread_count = torch.ones(1, 1, requires_grad=True), set(), torch.get_num_threads()

    def compute_block(index):
        thread_states.add((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        return weight @ torch.full((1, 1), float(index))

    with mode(), torch.autocast("cpu", torch.bfloat16):
        results = map_blocks(compute_block, [(index,) for index in range(6)], thread_count=2)
    assert [(float(x), x.dtype, x.requires_grad) for x in results] == [(n, torch.bfloat16, False) for n in range(6)]
    assert thread_states == {(False, 1)} and torch.get_num_threads() == original_thread_count


@torch.no_grad()
def test_map_blocks_propagates_an_error_and_restores_the_thread_count():
    original_thread_count = torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        map_blocks(lambda index: 1 / index, [(1,), (0,), (2,), (3,)], thread_count=2)
    assert torch.get_num_threads() == original_thread_count

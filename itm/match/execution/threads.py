"""One thread per block on a CPU: a block fits one core's cache, and is too small to divide among several cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

MIN_BLOCKS_PER_THREAD = 2  # With fewer, some cores would be idle for much of the time.


def map_blocks[T](function: Callable[..., T], blocks: Sequence[Sequence[Any]], thread_count: int) -> list[T]:
    """Return `function(*block)` for each block. With gradients or few blocks, torch's own threads divide each."""
    if thread_count < 2 or len(blocks) < MIN_BLOCKS_PER_THREAD * thread_count or torch.is_grad_enabled():
        return [function(*block) for block in blocks]
    # These modes are thread-local.
    is_inference = torch.is_inference_mode_enabled()
    autocast_dtype, is_autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def run_block(block: Sequence[Any]) -> T:
        with torch.inference_mode(is_inference), torch.no_grad(), torch.autocast("cpu", autocast_dtype, is_autocast):
            return function(*block)

    torch_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # A new thread adopts the thread count when it first queries it.
        with ThreadPoolExecutor(thread_count, initializer=torch.get_num_threads) as pool:
            return list(pool.map(run_block, blocks))
    finally:
        torch.set_num_threads(torch_thread_count)

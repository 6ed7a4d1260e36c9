"""`python -m tests.cuda.simulate MODULE ARGUMENTS` runs a module with a simulated `cuda:0`, and fails if that is idle.

`simulated_device.py`, in the directory that ITM_TEST_DATA names, says what it enforces. It cannot be undone, hence the
separate process. Under torchrun, Gloo carries the values, after each collective is checked for what NCCL demands.
"""

import io
import os
import pickle
import runpy
import sys

import torch
import torch.distributed as dist

NCCL_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
NCCL_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class HostOnlyPickler(pickle.Pickler):
    def persistent_id(self, value):
        assert not (torch.is_tensor(value) and value.is_cuda), "every process would put this on the sender's GPU"


def mock_nccl():
    start, reduce, gather = dist.init_process_group, dist.all_reduce, dist.all_gather
    gather_objects = dist.all_gather_object

    def assert_same_call(*call):
        """Assert that all processes make the same `call`. Otherwise NCCL hangs or corrupts memory."""
        gather_objects(calls := [None] * dist.get_world_size(), call)
        assert calls == [call] * len(calls), f"the processes disagree: {calls}"

    def check_tensors(name, *tensors):
        for x in tensors:
            assert x.is_cuda and x.is_contiguous() and x.dtype in NCCL_TYPES, (name, x.device, x.stride(), x.dtype)
        [layout] = {(tuple(x.shape), x.dtype) for x in tensors}
        assert_same_call(name, layout)

    def init_process_group(backend, **options):
        assert backend == "nccl"
        start("gloo", **options)

    def all_reduce(tensor):
        check_tensors("all_reduce", tensor)
        reduce(tensor.held)

    def all_gather(outputs, tensor):
        check_tensors("all_gather", *outputs, tensor)
        gather([output.held for output in outputs], tensor.held)

    def all_gather_object(values, value):
        HostOnlyPickler(io.BytesIO()).dump(value)
        assert_same_call("all_gather_object")
        gather_objects(values, value)

    for collective in (init_process_group, all_reduce, all_gather, all_gather_object):
        setattr(dist, collective.__name__, collective)


if __name__ == "__main__":
    sys.path.append(os.environ["ITM_TEST_DATA"])
    import simulated_device

    simulated_device.install()
    mock_nccl()
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    if dist.is_initialized():  # a thread of Gloo's that outlives Python aborts the process
        dist.destroy_process_group()
    launches = simulated_device.tally.launches
    assert launches["mm"] + launches["addmm"] + launches["mv"], "no matrix product ran on the device"

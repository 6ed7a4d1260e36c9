"""Device selection on other hardware, with mock drivers."""

import pytest
import torch

from itm.device import DeviceConfig, is_out_of_memory, select_device
from itm.distributed import ProcessGroup
from itm.errors import ItmError

A100 = "GPU 0: NVIDIA A100 (UUID: GPU-1)"


@pytest.fixture
def install_mock_driver(tmp_path, monkeypatch):
    """Return a function that puts an nvidia-smi printing `text` on PATH. torch detects no GPU."""

    def install_driver(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return install_driver


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize(
    ("listing", "cuda", "message"),
    [
        (A100, None, r"NVIDIA A100\).*a build for the CPU"),
        (A100, "13.0", "CUDA 13.0 does not start"),
        ("Failed to initialize NVML: Driver/library version mismatch", "12.9", "version mismatch"),
    ],
)
def test_select_device_raises_when_torch_cannot_use_the_gpu(
    install_mock_driver, monkeypatch, device, listing, cuda, message
):
    install_mock_driver(listing)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ItmError, match=f"{message}.*--device cpu"):
        select_device(device)
    assert select_device("cpu").device.type == "cpu"


@pytest.mark.parametrize(("listing", "visible"), [("No devices were found", "0"), (A100, ""), (A100, "-1")])
def test_select_device_uses_the_cpu_when_no_gpu_is_visible(install_mock_driver, monkeypatch, listing, visible):
    install_mock_driver(listing)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert select_device().device.type == "cpu"


def test_select_device_names_a_gpu_without_compiled_kernels(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for more")

    for name, return_value in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, return_value=return_value: return_value)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    with pytest.raises(ItmError, match=r"cannot use cuda:0: .*no kernel image.*--device cpu"):
        select_device()


def test_is_out_of_memory_recognizes_cuda_and_mps_errors():
    assert is_out_of_memory(torch.OutOfMemoryError())
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)"))
    assert is_out_of_memory(RuntimeError("Invalid buffer size: 20.00 GiB"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_mps_cache_stays_bounded_over_many_shapes(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 100)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 60)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 60 + len(graphs))
    monkeypatch.setattr(torch.mps, "empty_cache", graphs.clear)
    cache_sizes = []
    for shape in range(100):
        DeviceConfig(torch.device("mps")).autocast()
        graphs.append(shape)
        cache_sizes.append(len(graphs))
    assert max(cache_sizes) == 26


@pytest.mark.parametrize(("device", "expected_device"), [("mps", "cpu"), ("cuda:1", "cuda:1")])
def test_process_group_exchanges_mps_tensors_on_the_cpu(monkeypatch, device, expected_device):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name, return_value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda return_value=return_value: return_value)
    assert ProcessGroup.join(DeviceConfig(torch.device(device))).device == torch.device(expected_device)

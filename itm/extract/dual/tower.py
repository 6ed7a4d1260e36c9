"""One tower of a dual encoder, in plain torch on the published weights. Both are pre-norm transformers.

It avoids the import time of transformers, and computes only the rows of a layer that are used.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.dual.model_spec import Architecture
from itm.extract.hub import Snapshot, list_weight_files
from itm.extract.model_loading import read_tensors

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid_(),
}
MIN_PACKED_ROWS = 512  # From this many input rows, reordering a weight matrix for oneDNN saves time.
_FUSED_ACTIVATIONS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}  # oneDNN fuses these with the matmul.


class Tower:
    """`modality` is "text" or "vision". Matmuls use the precision of `hardware`, and the residual stream float32."""

    def __init__(self, snapshot: Snapshot, modality: str, architecture: Architecture, hardware: DeviceConfig) -> None:
        self.is_clip, self.head_count, self.depth = architecture.is_clip, architecture.head_count, architecture.depth
        self.activation, self.eps = architecture.activation, architecture.eps
        if self.activation not in _ACTIVATIONS:
            raise ItmError(f"{snapshot.path} has the activation {self.activation!r}, which is not implemented.")
        self.path, self.device, self.dtype = snapshot.path, hardware.device, hardware.dtype
        # Keys are relative to the tower. CLIP's projections are outside it, and keep their full keys.
        tensors, other_prefix = (
            read_tensors(list_weight_files(snapshot.path)),
            "vision_model." if modality == "text" else "text_model.",
        )
        self._stored = {
            k.removeprefix(f"{modality}_model."): x for k, x in tensors.items() if not k.startswith(other_prefix)
        }
        self._converted: dict[tuple[str, torch.dtype], Tensor] = {}
        self._packed: dict[str, Tensor] = {}
        # oneDNN is as fast as torch's default in bfloat16, and twice as fast in float32 on an AMD with AVX-512.
        self._uses_onednn = self.device.type == "cpu" and _has_onednn_matmul(self.dtype)

    def get_stored_tensor(self, key: str) -> Tensor:
        """Return the memory-mapped host tensor `key`, of which only the indexed rows are read."""
        if key not in self._stored:
            raise ItmError(f"The weights in {self.path} are missing {key}. Download the model again.")
        return self._stored[key]

    def weight(self, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if (key, dtype) not in self._converted:
            self._converted[key, dtype] = self.get_stored_tensor(key).to(self.device, dtype)
        return self._converted[key, dtype]

    def _get_matrix(self, name: str, packed: bool) -> Tensor:
        if not packed:
            return self.weight(f"{name}.weight", self.dtype).flatten(1)
        if name not in self._packed:
            weight = self.get_stored_tensor(f"{name}.weight").flatten(1).to(self.dtype)
            self._packed[name] = torch.ops.mkldnn._reorder_linear_weight(weight, 1024)
        return self._packed[name]

    def linear(self, name: str, x: Tensor, activate: bool = False) -> Tensor:
        x, weight = (
            x.to(self.dtype),
            self._get_matrix(name, packed=self._uses_onednn and x.shape[:-1].numel() >= MIN_PACKED_ROWS),
        )
        bias = self.weight(f"{name}.bias", self.dtype) if f"{name}.bias" in self._stored else None
        if self._uses_onednn and activate and self.activation in _FUSED_ACTIVATIONS:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], _FUSED_ACTIVATIONS[self.activation])
        if self._uses_onednn:
            y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        else:
            y = F.linear(x, weight, bias)
        return _ACTIVATIONS[self.activation](y) if activate else y

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, self.eps)

    def apply_mlp(self, name: str, x: Tensor) -> Tensor:
        return self.linear(f"{name}.fc2", self.linear(f"{name}.fc1", x, activate=True))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
        """Attend from `queries` [N, M, H] over `keys` and `values` [N, L, H], and return [N, M, H]."""
        q, k, v = (x.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for x in (queries, keys, values))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)

    def apply_layer(self, index: int, x: Tensor, rows: slice | None = None, causal: bool = False) -> Tensor:
        """Apply layer `index` to `x` [N, L, H]. With `rows`, compute only those, which attend to all L."""
        name, rows, causal = f"encoder.layers.{index}", rows or slice(None), causal and rows is None
        normalized = self.norm(f"{name}.layer_norm1", x).to(self.dtype)
        keys, values = (self.linear(f"{name}.self_attn.{kind}_proj", normalized) for kind in "kv")
        queries = self.linear(f"{name}.self_attn.q_proj", normalized[:, rows].contiguous())
        x = x[:, rows] + self.linear(f"{name}.self_attn.out_proj", self.attend(queries, keys, values, causal))
        return x.add_(self.apply_mlp(f"{name}.mlp", self.norm(f"{name}.layer_norm2", x)))


def _has_onednn_matmul(dtype: torch.dtype) -> bool:
    """Return whether oneDNN multiplies in `dtype` on this CPU. bfloat16 requires more than AVX2."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())

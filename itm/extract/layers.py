"""Access to the layers of a transformers model, for fine-tuning."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from itm.errors import ItmError, format_list


class LayerInput(NamedTuple):
    hidden_state: Tensor  # [N, T, H]
    args: tuple[Any, ...]  # The remaining arguments of the call.
    kwargs: dict[str, Any]


class _StopForwardError(Exception):
    pass


def find_layers(model: Any) -> list[nn.Module]:
    """Return the modules whose outputs are the hidden states of `model`. Those of Swin are its stages."""
    layer_lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next((list(layers) for layers in layer_lists if len(layers) == model.config.num_hidden_layers), [])


def capture_layer_inputs(layers: Sequence[nn.Module], run_model: Callable[[], object]) -> list[LayerInput]:
    """Return the input of each of `layers` during `run_model`, which is stopped before the last of them runs."""
    inputs = []

    def record_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(LayerInput(args[0], args[1:], kwargs))
        if layer is layers[-1]:
            raise _StopForwardError

    with ExitStack() as hooks, suppress(_StopForwardError):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_input, with_kwargs=True))
        run_model()
    return inputs


def load_layer_weights(model: Any, weights: Mapping[str, Tensor], source: object) -> None:
    """Load `weights`, whose keys start with a layer's index, into `model`. `source` names them in an error."""
    indices = {key.partition(".")[0] for key in weights}
    layers = nn.ModuleDict({str(i): layer for i, layer in enumerate(find_layers(model)) if str(i) in indices})
    if mismatched_keys := sorted(layers.state_dict().keys() ^ weights.keys()):
        raise ItmError(
            f"The fine-tuned layers of {source} do not fit {type(model).__name__}: only one of them has "
            f"{format_list(mismatched_keys, 3)}. Install the version of transformers that trained the run."
        )
    layers.load_state_dict(weights)

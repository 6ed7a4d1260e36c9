"""The fine-tuned layers of a backbone, called its tail, and the matcher that trains them.

A tail maps the output of the frozen layers to features. With its pretrained weights, these equal the store's.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from itm.device import is_out_of_memory
from itm.errors import ItmError
from itm.extract.bert import Bert
from itm.extract.grid import Grid
from itm.extract.layers import LayerInput, capture_layer_inputs, find_layers
from itm.extract.text import batch_by_length
from itm.match import CaptionBatch, Encoded, ImageBatch, Matcher, PairOutput
from itm.match.execution.compilation import compute_relative_error

BACKBONE_HINT = "Extract a store with BERT and with `--detector grid` on DINOv2, ViT or Swin, or remove the setting."
CPU_CAPTION_GROUP_SIZE = 32  # On a CPU, padding costs more than further calls do.
MAX_INITIAL_ERROR = 1e-3  # Between a tail's features and its extractor's, in float32.
PROBE_CAPTIONS = ("a dog", "a red circle, and a blue square on the left")


class Tail(nn.ModuleDict, ABC):
    """The last `layer_count` layers of the model of `extractor`, by their indices. It shares their parameters."""

    modality: str

    def __init__(self, extractor: Any, layer_count: int) -> None:
        super().__init__()
        self.extractor, layers = extractor, find_layers(extractor.model)
        self.setting, depth = f"{self.modality}_finetune_layers={layer_count}", extractor.model.config.num_hidden_layers
        if layer_count > depth:
            raise ItmError(f"{self.setting} exceeds the {depth} layers of the {self.modality} backbone. Lower it.")
        self.first_index = depth - layer_count
        # Hidden state i is the input of layer i. The features are made of these states.
        self.state_indices = [index % (depth + 1) for index in extractor.layers]
        if (last_index := max(self.state_indices)) <= self.first_index:
            raise ItmError(
                f"{self.setting} would train no layer that the features depend on: the store was extracted with "
                f"layers={list(extractor.layers)}. Set it to at least {depth - last_index + 1}."
            )
        self.update({str(index): layer for index, layer in enumerate(layers) if self.first_index <= index < last_index})
        self.prefix = tuple(layers[: self.first_index + 1])  # Ends with the first fine-tuned layer.
        self.requires_grad_(True).eval()

    @abstractmethod
    def compute_probe_features(self) -> tuple[Tensor, Tensor]:
        """Return the features of a few inputs, from this tail and from its extractor."""

    def check_features(self) -> None:
        """Raise unless calling the layers directly reproduces the extractor, which not every architecture allows."""
        message = f"{self.setting} does not support {type(self.extractor.model).__name__}"
        try:
            with torch.no_grad():
                actual, expected = self.compute_probe_features()
                error = compute_relative_error([actual.cpu()], [expected])
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as cause:
            if is_out_of_memory(cause):
                raise
            raise ItmError(f"{message}: its layers cannot run on their own ({cause}). {BACKBONE_HINT}") from cause
        if not error <= MAX_INITIAL_ERROR:
            raise ItmError(f"{message}: on their own, its layers change the features by {error:.1%}. {BACKBONE_HINT}")


class TextTail(Tail):
    """Reads tokens [S, 2H]: the input of its first layer, and the sum of the frozen states that the features use."""

    modality = "text"
    extractor: Bert

    @torch.no_grad()
    def compute_inputs(self, texts: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Run the frozen layers, and yield each of `texts` with its tokens [T, 2H], grouped by length."""
        bert = self.extractor
        for rows, ids in batch_by_length(bert.tokenize(texts)["input_ids"], bert.batch_tokens):
            run_model = partial(bert.model, input_ids=ids.to(bert.hardware.device))
            states = [layer_input.hidden_state for layer_input in capture_layer_inputs(self.prefix, run_model)]
            frozen_states = (states[index] for index in self.state_indices if index <= self.first_index)
            tokens = torch.cat([states[-1], sum(frozen_states, torch.zeros_like(states[-1]))], dim=-1)
            yield from zip((texts[row] for row in rows), tokens.cpu(), strict=True)

    def forward(self, captions: CaptionBatch) -> CaptionBatch:
        inputs, frozen_sum = captions.tokens.float().chunk(2, dim=-1)
        padded, mask = captions.pad(inputs), captions.mask()
        if padded.is_cpu:
            order, groups = captions.lengths.argsort(stable=True), []
            for indices in order.split(CPU_CAPTION_GROUP_SIZE):
                length = int(captions.lengths[indices].max())
                group = self._sum_states(padded[indices, :length], mask[indices, :length])
                groups.append(F.pad(group, (0, 0, 0, mask.shape[1] - length)))
            tuned_sum = torch.cat(groups).index_select(0, order.argsort())
        else:
            tuned_sum = self._sum_states(padded, mask)
        return replace(captions, tokens=(frozen_sum + captions.unpad(tuned_sum)) / len(self.state_indices))

    def _sum_states(self, state: Tensor, mask: Tensor) -> Tensor:
        """Run the layers on `state` [C, T, H], and sum the states that the features use. Padding is set to zero."""
        attention_bias = torch.zeros_like(mask, dtype=state.dtype).masked_fill(~mask, -torch.inf)[:, None, None]
        used_states = []
        for index, layer in self.items():
            state = _get_hidden_state(layer(state, attention_bias))
            used_states += [state] * self.state_indices.count(int(index) + 1)
        return sum(used_states[1:], used_states[0]) * mask[..., None]

    def compute_probe_features(self) -> tuple[Tensor, Tensor]:
        inputs = dict(self.compute_inputs(PROBE_CAPTIONS))
        tokens = [inputs[text] for text in PROBE_CAPTIONS]
        captions = CaptionBatch(torch.cat(tokens), torch.tensor(list(map(len, tokens))))
        expected = np.concatenate([row.states for row in self.extractor.encode(PROBE_CAPTIONS)])
        return self(captions.to(self.extractor.hardware.device)).tokens, torch.from_numpy(expected)


class ImageTail(Tail):
    """Reads `hidden_states`, and replaces the channels of the stored `features` that come from its layers."""

    modality = "image"
    extractor: Grid

    @torch.no_grad()
    def compute_inputs(self, prepared: Sequence[Any]) -> Tensor:
        """Run the frozen layers on the `prepared` images, and return the input [I, T, H] of the first tuned layer."""
        return capture_layer_inputs(self.prefix, partial(self.extractor.compute_states, prepared))[-1].hidden_state

    @cached_property
    def _probe(self) -> list[Any]:
        pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
        return [self.extractor.prepare(Image.fromarray(pixels))]

    @cached_property
    @torch.no_grad()
    def _layer_arguments(self) -> list[LayerInput]:
        """What the model passes to each layer besides the state. All images have one size, so it is constant."""
        return capture_layer_inputs(list(self.values()), partial(self.extractor.compute_states, self._probe))

    @cached_property
    @torch.no_grad()
    def _channel_counts(self) -> list[int]:
        states = self.extractor.compute_states(self._probe)
        return [2 * states[index].shape[-1] for index in self.state_indices]

    def forward(self, images: ImageBatch) -> ImageBatch:
        assert images.hidden_states is not None
        state, tuned_features = images.hidden_states.float(), {}
        for (index, layer), (_, args, kwargs) in zip(self.items(), self._layer_arguments, strict=True):
            state = _get_hidden_state(layer(state, *args, **kwargs))
            if int(index) + 1 in self.state_indices:
                features = self.extractor.pool_cells(state.float())
                if images.region_indices is not None:
                    features = features.take_along_dim(images.region_indices[..., None], dim=1)
                tuned_features[int(index) + 1] = features
        chunks = zip(self.state_indices, images.features.float().split(self._channel_counts, dim=-1), strict=True)
        features = torch.cat([tuned_features.get(index, stored) for index, stored in chunks], dim=-1)
        return replace(images, features=features, hidden_states=None, region_indices=None)

    def compute_probe_features(self) -> tuple[Tensor, Tensor]:
        expected = torch.from_numpy(self.extractor.detect(self._probe)[0].features).repeat(2, 1, 1)
        images = ImageBatch(expected, hidden_states=self.compute_inputs(self._probe * 2))
        return self(images.to(self.extractor.hardware.device)).features, expected


def _get_hidden_state(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class FinetunedMatcher(Matcher):
    """`matcher` behind `tails`, which has the keys "image", "text" or both. Only training uses it."""

    def __init__(self, matcher: Matcher, tails: nn.ModuleDict) -> None:
        super().__init__(matcher.settings, matcher.inputs)
        self.matcher, self.tails = matcher, tails
        self.applies_sigmoid, self.couples_pairs = matcher.applies_sigmoid, matcher.couples_pairs
        self.regions_are_queries, self.trains_direct_scores = matcher.regions_are_queries, matcher.trains_direct_scores

    def encode_images(self, images: ImageBatch) -> Encoded:
        return self.matcher.encode_images(self.tails["image"](images) if "image" in self.tails else images)

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        return self.matcher.encode_captions(self.tails["text"](captions) if "text" in self.tails else captions)

    def compute_direct_scores(self, images: Encoded, captions: Encoded) -> list[Tensor]:
        return self.matcher.compute_direct_scores(images, captions)

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        output: PairOutput = self.matcher(images, captions)
        return output

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        return self.matcher.score_pairs(images, captions)

    def extra_loss(self, images: Encoded, captions: Encoded, image_indices: Tensor) -> Tensor | float:
        return self.matcher.extra_loss(images, captions, image_indices)

    def compute_auxiliary_loss(
        self, auxiliary: Tensor, images: Encoded, captions: Encoded, image_indices: Tensor
    ) -> Tensor | float:
        return self.matcher.compute_auxiliary_loss(auxiliary, images, captions, image_indices)

    def update_statistics(self, auxiliary: Tensor) -> None:
        self.matcher.update_statistics(auxiliary)

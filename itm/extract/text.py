"""The base class of text encoders, and the import paths of the built-in ones."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from itm.device import DeviceConfig
from itm.extract.hub import fetch_model, is_dual_encoder

DEFAULT_ENCODER = "google-bert/bert-base-uncased"
TEXT_ENCODER_GROUP = "itm.text_encoders"
TEXT_ENCODERS = {"bert": "itm.extract.bert:Bert", "siglip": "itm.extract.dual.text:TextTower"}

Advance = Callable[[int], object]  # Receives the number of captions in each finished batch.


@dataclass(frozen=True)
class Tokens:
    """One caption of T tokens."""

    states: np.ndarray  # [T, H] float32
    offsets: np.ndarray  # [T, 2]: each token's span of characters; (0, 0) for those that mark the start and the end
    cut: bool  # the caption was longer than `max_tokens`
    pooled: np.ndarray | None = None  # [E] float32: a dual encoder's own vector, not normalised


class TextEncoder(ABC):
    """Turns captions into token states. A caption's states never depend on the other captions of its batch."""

    Settings: ClassVar[type]  # a frozen dataclass of all that changes the states; each field has a default

    width: int  # H
    max_tokens: int
    fingerprint: str  # a hash of the weights, equal wherever they came from
    revision: str | None = None  # the Hub's commit, for weights that came from there

    @abstractmethod
    def __init__(self, weights: str, settings: Any, hardware: DeviceConfig, revision: str | None = None) -> None: ...

    @abstractmethod
    def encode(self, captions: Sequence[str], advance: Advance = lambda _: None) -> list[Tokens]: ...


def encoder_kind(weights: str, revision: str | None = None) -> str:
    """Return the name of the text encoder that reads `weights`. `NAME` or `NAME:ANYTHING` selects a plug-in."""
    if (name := weights.partition(":")[0]) in entry_points(group=TEXT_ENCODER_GROUP).names:
        return name
    return "siglip" if is_dual_encoder(fetch_model(weights, revision)) else "bert"


def batch_by_length(ids: Sequence[Sequence[int]], batch_tokens: int) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the row indices and the `ids` [N, T] of captions of equal length, about `batch_tokens` at a time."""
    groups = defaultdict(list)
    for row, tokens in enumerate(ids):
        groups[len(tokens)].append(row)
    for length, rows in groups.items():
        step = math.ceil(len(rows) / math.ceil(len(rows) * length / batch_tokens))  # no small last batch
        for start in range(0, len(rows), step):
            yield rows[start : start + step], torch.tensor([ids[row] for row in rows[start : start + step]])

"""Words from the token states of a frozen text encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.batches import CaptionBatch
from itm.match.functional import build_linear


class PhraseEncoder(nn.Module):
    """Concatenates convolutions of kernel sizes 1, 2 and 3, projects them, and adds a projection of the token."""

    def __init__(self, token_dim: int, channel_count: int, output_dim: int) -> None:
        super().__init__()
        # A convolution is a linear map of its window: the token, the next token and the previous token.
        self.convolutions = nn.ModuleList(build_linear(size * token_dim, channel_count) for size in (1, 2, 3))
        self.join = build_linear(3 * channel_count, output_dim)
        self.skip = build_linear(token_dim, output_dim)

    def forward(self, captions: CaptionBatch) -> Tensor:
        x, caption_indices = captions.tokens.to(self.skip.weight.dtype), captions.get_caption_indices()
        has_previous = F.pad(caption_indices[1:] == caption_indices[:-1], (1, 0))[:, None]
        window = torch.cat([x, (x * has_previous).roll(-1, 0), x.roll(1, 0) * has_previous], dim=1)  # [S, 3H]
        phrases = torch.cat([layer(window[:, : layer.in_features]) for layer in self.convolutions], dim=1).relu()
        return self.join(phrases) + self.skip(x)  # [S, output_dim]

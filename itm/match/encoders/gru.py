"""The bidirectional GRU that SCAN, SGRAF, VSE∞ and RCAR were published with."""

import torch
from torch import Tensor, nn

from itm.match.batches import CaptionBatch
from itm.match.functional import disable_autocast


class BiGru(nn.GRU):
    """One bidirectional layer whose two directions are averaged."""

    def __init__(self, input_dim: int, hidden_dim: int) -> None:
        super().__init__(input_dim, hidden_dim, bidirectional=True, batch_first=True)

    def encode_padded(self, x: Tensor, mask: Tensor) -> Tensor:
        """Map `x` [n, T, E] to [n, T, D]. The output is undefined where `mask` [n, T] is False.

        Each direction must read the padding last, so the backward direction gets a right-aligned copy.
        """
        length, lengths = x.shape[1], mask.sum(1)[:, None, None]
        positions = torch.arange(length, device=x.device)[:, None]
        right_aligned = x.take_along_dim((positions + lengths) % length, dim=1)
        with disable_autocast(x):  # cuDNN may use float16, in which unscaled gradients underflow.
            states = self(torch.cat([x, right_aligned]))[0]
        forward_states, backward_states = (
            states[: len(x), :, : self.hidden_size],
            states[len(x) :, :, self.hidden_size :],
        )
        return (forward_states + backward_states.take_along_dim((positions - lengths) % length, dim=1)) / 2


class GruEncoder(nn.Module):
    """Maps word ids to [S, output_dim]."""

    def __init__(self, vocabulary_size: int, embedding_dim: int, output_dim: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, embedding_dim)
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)
        self.dropout = nn.Dropout(dropout)
        self.gru = BiGru(embedding_dim, output_dim)

    def forward(self, captions: CaptionBatch) -> Tensor:
        embeddings = captions.pad(self.dropout(self.embed(captions.tokens)))
        return captions.unpad(self.gru.encode_padded(embeddings, captions.mask()))

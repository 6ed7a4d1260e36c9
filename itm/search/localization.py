"""Selection of the region that shows a short query.

The region with the highest cosine is often background, because a vision transformer stores information about the entire
image in its uniform patches. Those patches resemble each other, so a region also has to differ from the rest.
"""

import torch.nn.functional as F
from torch import Tensor

MIN_COSINE_Z_SCORE = 0.75  # A selected region that has a lower standardized cosine than this is unreliable.


def select_regions(cosines: Tensor, features: Tensor, pooled_dim: int) -> list[int | None]:
    """Return the index of the region of each image that shows the query, or None if no region is reliable.

    `cosines` [I, R] are those of the query with the regions. `features` [I, R, F] are a dual encoder's region features,
    which come from a middle layer after the first `pooled_dim`.
    """
    appearance = F.normalize(features[..., pooled_dim:].float(), dim=-1)
    typicality = (appearance * appearance.mean(1, keepdim=True)).sum(-1)
    z_scores = _standardize_rows(cosines.float().cpu())
    indices = (z_scores - _standardize_rows(typicality)).argmax(1).tolist()
    return [index if row[index] >= MIN_COSINE_Z_SCORE else None for row, index in zip(z_scores, indices, strict=True)]


def _standardize_rows(values: Tensor) -> Tensor:
    return (values - values.mean(1, keepdim=True)) / (values.std(1, correction=0, keepdim=True) + 1e-6)

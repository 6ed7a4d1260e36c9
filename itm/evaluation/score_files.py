"""Score matrices that were computed elsewhere, and the .npz file that stores one with its images and captions."""

import unicodedata
import zipfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from itm.errors import ItmError, format_count, format_list
from itm.files.outputs import MARKER
from itm.files.writing import open_atomically
from itm.manifests import match_names
from itm.store.dataset import Dataset, Split

LAYOUT_HINT = "Write it with numpy.savez(path, scores=..., images=..., captions=..., caption_image=...)."


def to_score_matrix(scores: Tensor | np.ndarray, image_count: int, caption_count: int, label: str) -> Tensor:
    """Validate `scores` [`image_count`, `caption_count`], and return them on the CPU. Errors call them `label`.

    The result is float64 if float32 could round different scores to a tie.
    """
    try:
        if not isinstance(scores, Tensor):
            array = np.asarray(scores)
            scores = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        if scores.is_complex():
            raise TypeError(f"its dtype is {scores.dtype}")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ItmError(f"{label} must be a tensor or an array of real numbers: {error}") from error
    if (shape := list(scores.shape)) != [image_count, caption_count]:
        hint = "It is transposed: pass its transpose." if shape == [caption_count, image_count] else "Score every pair."
        raise ItmError(
            f"{label} has the shape {shape}, expected [{image_count}, {caption_count}]: a row for each image and a "
            f"column for each caption. {hint}"
        )
    fits_float32 = scores.is_floating_point() and scores.dtype != torch.float64
    matrix = scores.detach().to("cpu", torch.float32 if fits_float32 else torch.float64)
    if not torch.stack(matrix.aminmax()).isfinite().all():
        invalid_mask = ~matrix.isfinite()
        row, column = divmod(int(invalid_mask.view(torch.uint8).argmax()), caption_count)
        raise ItmError(
            f"{label} is not finite for {format_count(int(invalid_mask.count_nonzero()), 'pair')}, such as "
            f"{float(matrix[row, column])} at [{row}, {column}]. Give a pair that was not scored a finite score below "
            "all others."
        )
    return matrix


def write_score_file(path: Path, scores: Tensor, split: Split) -> None:
    with open_atomically(path) as file:
        np.savez(
            file,
            scores=scores.numpy(),
            images=np.array(split.images),
            captions=np.array(split.captions),
            caption_image=split.caption_image_indices,
            marker=np.array(MARKER.encode()),
        )


def is_score_file(path: str | Path) -> bool:
    """Return whether `path` must be read as a score file. Runs and stores are directories."""
    return Path(path).is_file() or (Path(path).suffix == ".npz" and not Path(path).exists())


@dataclass(frozen=True)
class ScoreFile:
    """The layout of a file of `write_score_file`. Its matrix is read only on request."""

    path: Path
    images: list[str]
    captions: list[str]
    caption_image_index: list[int]

    @classmethod
    def from_path(cls, path: Path) -> "ScoreFile":
        images, captions = _read_strings(path, "images"), _read_strings(path, "captions")
        indices = _read_array(path, "caption_image")
        if indices.dtype.kind not in "iu" or indices.shape != (len(captions),):
            raise ItmError(
                f"{path}: 'caption_image' is {indices.dtype} {list(indices.shape)}, expected {len(captions):,} "
                "integers: for each caption, the index of its image in 'images'."
            )
        if len(invalid_indices := indices[(indices < 0) | (indices >= len(images))]):
            raise ItmError(
                f"{path}: 'caption_image' must contain indices into 'images', in [0, {len(images) - 1}], "
                f"got {invalid_indices[0]}."
            )
        if repeated_images := [name for name, count in Counter(images).items() if count > 1]:
            raise ItmError(f"{path}: 'images' repeats {format_list(repeated_images, 3)}. Give each image one row.")
        return cls(path, images, captions, indices.tolist())

    def read_scores(self, dataset: Dataset, split: Split, allows_extra_captions: bool = False) -> Tensor:
        """Read the scores [I, C] in the order of `split`, matching rows by image name and columns by image and text."""
        rows = self._match_rows(dataset, split)
        columns = self._match_columns(split, rows, allows_extra_captions)
        array = _read_array(self.path, "scores")
        scores = to_score_matrix(array, len(self.images), len(self.captions), f"{self.path}: 'scores'")
        if rows == sorted(rows) and columns == list(range(len(self.captions))):
            return scores
        return scores[torch.tensor(rows)[:, None], torch.tensor(columns)]

    def _match_rows(self, dataset: Dataset, split: Split) -> list[int]:
        """Return the file's row for each image of `split`."""
        stored_names = match_names(self.images, dataset.images.names)
        rows = {stored_names.get(name): row for row, name in enumerate(self.images)}
        missing_images, split_images = [name for name in split.images if name not in rows], set(split.images)
        extra_images = [name for name in self.images if stored_names.get(name) not in split_images]
        if not missing_images and len(self.images) == len(split.images):
            return [rows[name] for name in split.images]
        subject = f"the {split.name} split of {dataset.path}"
        if not extra_images:
            raise ItmError(
                f"{self.path} is incomplete, or names an image twice: it has {len(self.images):,} rows for the "
                f"{format_count(len(split.images), 'image')} of {subject}"
                + (f", and none for {format_list(missing_images, 3)}" if missing_images else "")
                + ". Give each image one row."
            )
        image_splits = {dataset.stored_image_names.get(image): name for image, name in dataset.table.split_of.items()}
        file_splits = {image_splits.get(stored_names.get(name, ""), "") for name in self.images}
        if "" in file_splits:
            hint = f"The split's images have names like {split.images[0]}. Check --store."
        else:
            flag_value = "all" if len(file_splits) > 1 else min(file_splits)
            hint = f"Its images are from {format_list(sorted(file_splits))}: pass --split {flag_value}."
        raise ItmError(
            f"{self.path} has {format_count(len(extra_images), 'image')} outside {subject}: "
            f"{format_list(extra_images, 3)}. {hint}"
        )

    def _match_columns(self, split: Split, rows: list[int], allows_extra_captions: bool) -> list[int]:
        """Return the file's column for each caption of `split`. `rows` is the result of `_match_rows`."""
        unused_columns: dict[tuple[int, str], list[int]] = defaultdict(list)
        for column, row in reversed(list(enumerate(self.caption_image_index))):
            unused_columns[row, _normalize_caption(self.captions[column])].append(column)
        columns, missing_captions = [], []
        for index, text in zip(split.caption_image_indices.tolist(), split.captions, strict=True):
            if candidates := unused_columns[rows[index], _normalize_caption(text)]:
                columns.append(candidates.pop())
            else:
                missing_captions.append(f"{text!r} of {split.images[index]}")
        if missing_captions:
            raise ItmError(
                f"{self.path} has no column for {format_count(len(missing_captions), 'caption')} of the {split.name} "
                f"split: {format_list(missing_captions, 2)}. Score every caption, and check that 'captions' has the "
                "caption file's text and 'caption_image' the index of its image."
            )
        extra_captions = [repr(text) for (_, text), candidates in unused_columns.items() for _ in candidates]
        if extra_captions and not allows_extra_captions:
            raise ItmError(
                f"{self.path} has {format_count(len(extra_captions), 'caption')} outside the {split.name} split: "
                f"{format_list(extra_captions, 2)}. Remove those columns, or check --store."
            )
        return columns


def _normalize_caption(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _read_array(path: Path, name: str) -> np.ndarray:
    """Read the array `name` of the .npz file at `path`, without unpickling anything."""
    if not path.is_file():
        raise ItmError(f"{path} does not exist. Give a run, a store or an .npz file of scores.")
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ItmError(
                f"{path} is not a run, a store or an .npz file of scores. Pickled files are not loaded, because they "
                f"can run code, and a bare array does not name its images and captions. {LAYOUT_HINT}"
            )
        try:
            with zipfile.ZipFile(file) as archive:
                if f"{name}.npy" in archive.namelist():
                    with archive.open(f"{name}.npy") as member:
                        return np.lib.format.read_array(member, allow_pickle=False)
                member_names = [member_name.removesuffix(".npy") for member_name in archive.namelist()]
        except Exception as error:  # NumPy, zipfile and its decompressors have no common exception type.
            if "allow_pickle" in str(error):
                raise ItmError(
                    f"{path}: {name!r} is a pickled object array, which is not loaded because it can run code. "
                    "Save an array of numbers or strings, such as numpy.array(values, dtype=str)."
                ) from error
            raise ItmError(f"{path} is corrupt or truncated: {error}. Write or copy it again.") from error
    if any(member_name.endswith(".pkl") for member_name in member_names):
        raise ItmError(
            f"{path} is a pickled PyTorch file, which is not loaded because it can run code. If it is a model, use "
            f"`itm import checkpoint`. If it is a score matrix: {LAYOUT_HINT}"
        )
    raise ItmError(f"{path} has no array {name!r}; it has {format_list(member_names) or 'none'}. {LAYOUT_HINT}")


def _read_strings(path: Path, name: str) -> list[str]:
    """Read the array `name` as strings. Integers, such as COCO's image ids, are converted."""
    array = _read_array(path, name)
    if array.ndim != 1 or array.dtype.kind not in "USiu" or not array.size:
        raise ItmError(f"{path}: {name!r} is {array.dtype} {list(array.shape)}, expected a non-empty list of strings.")
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in array.tolist()]

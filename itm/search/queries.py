"""Features of a user's image or text. Stored features are preferred, so that scores agree with `evaluate`."""

import hashlib
import io
import os
import sys
import unicodedata
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from itm.errors import ItmError, format_list
from itm.extract.vocabulary import MAX_WORDS, compute_word_spans, split_words
from itm.files.reading import compute_sha256
from itm.manifests import match_names
from itm.manifests.limits import MAX_CAPTION_CHARACTERS
from itm.match import CaptionBatch, ImageBatch
from itm.progress import log
from itm.runs.features import as_caption_batch
from itm.runs.model import Model
from itm.search.image_files import ImageFiles
from itm.search.name_filter import QueryError
from itm.search.spans import Span
from itm.store import Index, TextReader
from itm.text_files import decode_text

MAX_QUERY_FILE_BYTES = 100_000_000
MAX_RECENT_IMAGES = 16  # The features of this many new images are cached, since explanations often follow a search.


@dataclass(frozen=True)
class QueryImage:
    features: ImageBatch  # A batch of one image.
    name: str | None = None  # Its name in the store.
    source: Path | bytes | None = None  # Its file or the file's content, if the user gave one.

    @property
    def label(self) -> str | None:
        return self.name or (str(self.source) if isinstance(self.source, Path) else None)


@dataclass(frozen=True)
class QueryText:
    text: str
    tokens: np.ndarray  # [T, H] states, or [T] word ids
    offsets: np.ndarray | None = None  # [T, 2], from BERT
    is_truncated: bool = False
    pooled: np.ndarray | None = None  # [E], from a dual encoder

    @property
    def spans(self) -> list[Span]:
        return (
            compute_word_spans(self.text)
            if self.offsets is None
            else [(start, stop) for start, stop in self.offsets.tolist()]
        )


def to_caption_batch(queries: Sequence[QueryText]) -> CaptionBatch:
    pooled = [query.pooled for query in queries if query.pooled is not None]
    return as_caption_batch(
        [query.text for query in queries], [query.tokens for query in queries], np.stack(pooled) if pooled else None
    )


ImageLike = str | Path | bytes | Image.Image | QueryImage


class QueryReader:
    """Reads queries as the features that `model` takes, from the store of `image_files` if it contains them."""

    def __init__(self, model: Model, image_files: ImageFiles | None) -> None:
        self.model, self.image_files = model, image_files
        self.dataset = dataset = image_files.dataset if image_files else None
        self.has_images = dataset is not None and bool(Index.read(dataset.path / "images").shards)
        if dataset and self.has_images:
            model.open_reader(
                dataset, stored_text=model.run is not None
            )  # This rejects a store that has other extractors.
        self._recent_features: dict[str, ImageBatch] = {}

    @cached_property
    def stored_text(self) -> TextReader | None:
        """The reader of the store's token states, or None unless they are from the model's text encoder."""
        if self.model.encoders.is_finetuned("text"):
            return None
        model_extractor, dataset = self.model.config.text, self.dataset
        return dataset.text if dataset and model_extractor and model_extractor == dataset.text.index.extractor else None

    def read_user_texts(self, texts: Sequence[str]) -> list[QueryText]:
        """Validate and read `texts`, and warn about truncation and unknown words."""
        for text in texts:
            _check_text(text)
        queries = self.read_texts(texts)
        if truncated_texts := [repr(query.text[:40]) for query in queries if query.is_truncated]:
            log.warning(f"Truncated to the model's maximum length: {format_list(truncated_texts, 3)}")
        if vocabulary := self.model.vocabulary:
            unknown_words = dict.fromkeys(
                word for text in texts for word in split_words(text) if word not in vocabulary
            )
            if unknown_words:
                log.warning(
                    f"Not in the run's vocabulary, so read as an unknown word: {format_list(map(repr, unknown_words))}"
                )
        return queries

    def read_caption_batch(self, texts: Sequence[str]) -> CaptionBatch:
        return to_caption_batch(self.read_texts(texts))

    def read_texts(self, texts: Sequence[str]) -> list[QueryText]:
        if vocabulary := self.model.vocabulary:
            return [
                QueryText(text, np.array(vocabulary.encode(text)), is_truncated=len(split_words(text)) > MAX_WORDS)
                for text in texts
            ]
        queries_by_text = {}
        if self.stored_text:
            stored_rows = self.stored_text.read([text for text in texts if text in self.stored_text])
            for row, text in enumerate(stored_rows.texts):
                pooled = None if stored_rows.pooled is None else stored_rows.pooled[row]
                is_truncated = any(map(str.isalnum, text[stored_rows.offsets[row].max() :]))
                queries_by_text[text] = QueryText(
                    text, stored_rows.states[row], stored_rows.offsets[row], is_truncated, pooled
                )
        if new_texts := [text for text in dict.fromkeys(texts) if text not in queries_by_text]:
            for text, tokens in zip(new_texts, self.model.encoders.text_encoder.encode(new_texts), strict=True):
                queries_by_text[text] = QueryText(
                    text, tokens.states.astype(np.float16), tokens.offsets, tokens.cut, tokens.pooled
                )
        return [queries_by_text[text] for text in texts]

    def read_stored_image(self, name: str, source: Path | bytes | None = None) -> QueryImage:
        """Return the stored image `name`, which is never interpreted as a path."""
        if not (self.dataset and self.image_files and self._has_image(name)):
            raise QueryError(f"The store has no image named {name!r}.")
        find_file = (lambda _: source) if isinstance(source, Path) else self.image_files.find
        reader = self.model.build_reader(self.dataset, find_file)
        return QueryImage(reader.read_images([name]), name, source)

    def read_image(self, source: ImageLike) -> QueryImage:
        """Read `source`, which is a path, a file's content, a Pillow image, or the name of a stored image."""
        if isinstance(source, QueryImage):
            return source
        if isinstance(source, Image.Image):
            file = io.BytesIO()
            ImageOps.exif_transpose(source).save(file, "PNG" if source.has_transparency_data else "TIFF")
            source = file.getvalue()
        if isinstance(source, bytes):
            return self._read_by_digest(source, hashlib.sha256(source).hexdigest())
        path, name = Path(source), self._match_exact_name(source)
        if not os.path.isfile(path):  # noqa: PTH113 (it accepts a name that exceeds the length limit)
            if name:
                return self.read_stored_image(name)
            store_clause = f", nor an image of {self.dataset.path}" if self.dataset else ""
            similar_name = self._find_similar_name(path)
            hint = f"Did you mean the store's {similar_name}?" if similar_name else "Check the path."
            raise ItmError(f"{source} is not a file{store_clause}. {hint}")
        # No extractor can read the file, but its path may identify a stored image.
        if self.model.config.images.imported:
            similar_name = self._find_similar_name(path)
            if stored_name := name or (similar_name if similar_name and self._is_file_of(path, similar_name) else None):
                return self.read_stored_image(stored_name, path)
        return self._read_by_digest(path, compute_sha256(path))

    def find_stored_name(self, image: QueryImage) -> str | None:
        """Return the name of `image` if the user gave the stored image itself, and not a duplicate of it."""
        if image.source is None or image.name is None:
            return image.name
        if not (isinstance(image.source, Path) and self.image_files):
            return None
        get_digest = self.image_files.get_digest
        duplicate_names = (name for name in self._image_names if get_digest(name) == get_digest(str(image.name)))
        candidates = chain([image.name], duplicate_names)
        return next((name for name in candidates if self._is_file_of(image.source, name)), None)

    def _has_image(self, name: str) -> bool:
        return self.image_files is not None and self.has_images and name in self.image_files

    @property
    def _image_names(self) -> list[str]:
        return self.image_files.names if self.image_files and self.has_images else []

    def _is_file_of(self, path: Path, name: str) -> bool:
        file = self.image_files.find(name) if self.image_files else None
        return file is not None and file.samefile(path)

    def _match_exact_name(self, source: str | Path) -> str | None:
        """Return `source` if it is the name of a stored image, as given or in Unicode form NFC."""
        return next(filter(self._has_image, (str(source), unicodedata.normalize("NFC", str(source)))), None)

    def _find_similar_name(self, path: Path) -> str | None:
        return match_names([str(path)], self._image_names).get(str(path))

    def _read_by_digest(self, source: Path | bytes, digest: str) -> QueryImage:
        if name := self._names_by_digest.get(digest[:32]):
            return self.read_stored_image(name, source)
        if digest not in self._recent_features:
            features = self.model.encoders.extract_image(source, digest[:32])
            retained_items = list(self._recent_features.items())[1 - MAX_RECENT_IMAGES :]
            self._recent_features = dict(retained_items) | {digest: features}
        return QueryImage(self._recent_features[digest], None, source)

    @cached_property
    def _names_by_digest(self) -> dict[str, str]:
        return {self.image_files.get_digest(name): name for name in self._image_names} if self.image_files else {}


def read_queries(path: str | Path) -> list[str]:
    """Read one query from each non-blank line of the file at `path`, or of standard input if `path` is "-"."""
    is_stdin = str(path) == "-"
    label = "Standard input" if is_stdin else path
    with nullcontext(sys.stdin.buffer) if is_stdin else Path(path).open("rb") as file:
        data = file.read(MAX_QUERY_FILE_BYTES + 1)
    if len(data) > MAX_QUERY_FILE_BYTES:
        raise ItmError(
            f"{label} exceeds the limit of {MAX_QUERY_FILE_BYTES:,} bytes of queries. Split it into smaller files."
        )
    queries = []
    for line_number, line in enumerate(decode_text(data, label).split("\n"), 1):
        text = " ".join(line.split())
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise ItmError(
                f"{label}, line {line_number}: the query has {len(text):,} characters, "
                f"and the limit is {MAX_CAPTION_CHARACTERS:,}. Shorten it."
            )
        if text:
            queries.append(text)
    if not queries:
        raise ItmError(f"{label} contains no queries. Give one on each line.")
    return queries


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise QueryError(f"The text must be a string, got {text!r:.40}.")
    if not text.strip():
        raise QueryError("The text is empty. Describe an image in a few words.")
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise QueryError(
            f"The text has {len(text):,} characters, and the limit is {MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise QueryError(f"The text {text[:40]!a} is not valid UTF-8. Check the terminal's encoding.") from None

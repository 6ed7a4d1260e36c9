"""The `embed` command, which writes a model's vectors as a Parquet file for a vector database."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from itm.config import to_json_dict
from itm.errors import ItmError
from itm.files.outputs import MARKER, check_output_file
from itm.files.writing import open_atomically
from itm.pipeline.searching import load
from itm.runs.model import Model
from itm.search.gallery import CACHE_CHUNK_SIZE
from itm.search.queries import read_queries


def embed(
    model: str | Path, out: str | Path, *, queries: str | Path | Sequence[str] | None = None, **options: Any
) -> dict[str, Any]:
    """Write to `out` the vectors of the store's images, or of `queries`, a list or a file with one text on each line.

    `options` are passed to `load`.
    """
    out, file = Path(out), queries if isinstance(queries, str | Path) else None
    if out.suffix.lower() != ".parquet":
        raise ItmError(f"Cannot write {out}: its name must end in .parquet.")
    check_output_file(out, [file])
    texts = None if queries is None else list(queries) if file is None else read_queries(file)  # type: ignore[arg-type]
    searcher = load(model, **options)
    if texts is None:
        column, batches = "image", searcher.iter_stored_embeddings()
    else:
        chunks = (texts[start : start + CACHE_CHUNK_SIZE] for start in range(0, len(texts) or 1, CACHE_CHUNK_SIZE))
        column, batches = "text", ((chunk, searcher.embed_texts(chunk)) for chunk in chunks)
    first_batch, row_count = next(batches), 0
    embed_dim = first_batch[1].shape[1]
    columns = {column: pa.string(), "embedding": pa.list_(pa.float32(), embed_dim)}
    image_files = searcher.collection.image_files if texts is None else None
    if image_files:
        columns["digest"] = pa.string()
    schema = pa.schema(columns, {"model": json.dumps(_describe_model(searcher.model))})
    with open_atomically(out) as sink, pq.ParquetWriter(sink, schema, use_dictionary=False) as writer:
        for names, vectors in chain([first_batch], batches):
            arrays = [names, pa.FixedSizeListArray.from_arrays(vectors.ravel(), embed_dim)]
            if image_files:
                arrays.append([image_files.get_digest(name) for name in names])
            writer.write_table(pa.table(arrays, schema=schema))
            row_count += len(names)
        writer.add_key_value_metadata({"creator": MARKER})
    return {"out": str(out), "rows": row_count, "width": embed_dim}


def _describe_model(model: Model) -> dict[str, Any]:
    """Return the metadata of `model`. Two files' vectors are compatible if `weights_hash` and `settings` are equal."""
    extractors = {"images": model.config.images, "text": model.config.text}
    return {"name": model.name, "weights_hash": model.weights_hash, "settings": model.settings} | {
        modality: extractor and to_json_dict(extractor) for modality, extractor in extractors.items()
    }

"""Time search: python benchmarks/search.py MODEL|IMAGE_DIRECTORY, or --photos 1000000 for a generated store.

It times the full command with a warm cache, and a reference transformers script that reads the image vectors from a
file. It then times single queries in a process that has loaded the model. A million images take 9 GB of disk.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

WEIGHTS, EMBED_DIM, SHARD_SIZE = "google/siglip2-base-patch16-224", 768, 4096
SUBJECTS = ["a brown dog", "two small children", "a woman in a red coat", "an old man with a hat", "three cyclists"]
SCENES = ["on the beach", "in front of a brick wall", "beside a lake at sunset", "in the middle of a crowded street"]
REFERENCE_SCRIPT = f"""
import sys, numpy, torch
from transformers import AutoModel, AutoTokenizer
model = AutoModel.from_pretrained("{WEIGHTS}", local_files_only=True)
tokenizer = AutoTokenizer.from_pretrained("{WEIGHTS}", local_files_only=True)
with torch.no_grad():
    tokens = tokenizer([sys.argv[2]], padding="max_length", max_length=64, return_tensors="pt")
    text = model.get_text_features(**tokens).pooler_output[0]
print((torch.from_numpy(numpy.load(sys.argv[1])) @ text).topk(10))
"""


def generate_store(store: Path, image_count: int) -> None:
    """Write `image_count` random vectors around a common mean, like real ones. One region per image saves disk."""
    import numpy as np

    from itm.extract.hub import fetch_model
    from itm.store import Extractor, ImageRows, ImageWriter

    snapshot, writer, generator = fetch_model(WEIGHTS), ImageWriter(store), np.random.default_rng(0)
    writer.claim(Extractor("siglip", snapshot.fingerprint, {}, WEIGHTS, snapshot.revision))
    mean, entries = generator.standard_normal(EMBED_DIM, np.float32), []
    for slot, start in enumerate(range(0, image_count, SHARD_SIZE)):
        indices = range(start, min(image_count, start + SHARD_SIZE))
        names, digests = (
            [f"{index // 1000:04d}/IMG_{index:07d}.jpg" for index in indices],
            [f"{index:032x}" for index in indices],
        )
        pooled = mean + generator.standard_normal((len(names), EMBED_DIM), np.float32)
        entries.append(writer.write(ImageRows(names, digests, pooled[:, None], pooled=pooled), None, slot))
    writer.add(entries, [1, EMBED_DIM])


def fill_cache(model: str, vectors_path: Path | None) -> dict[str, float]:
    import numpy as np

    from itm import load

    searcher = load(model, device="cpu")
    metrics = _time_function("first_search", lambda: searcher.search(SUBJECTS[0]))
    if vectors_path:
        np.save(vectors_path, searcher.embed_images()[:, :EMBED_DIM])
    return {"photos": len(searcher.images), **metrics}


def time_queries(model: str) -> dict[str, float]:
    from itm import load

    searcher = load(model, device="cpu")
    metrics = _time_function("load", lambda: searcher.search(SUBJECTS[0]))
    texts = [f"{subject} {scene}" for subject in SUBJECTS for scene in SCENES]
    metrics |= _time_function("query", lambda: searcher.search(texts.pop()), len(texts))
    short_texts = [" ".join(subject.split()[-2:]) for subject in SUBJECTS + SCENES]
    metrics |= _time_function("short_query", lambda: searcher.search(short_texts.pop()), len(short_texts))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return metrics | {"peak_gb": peak / 1e9}


def _time_function(label: str, function: Callable[[], object], repeat_count: int = 1) -> dict[str, float]:
    """Return the median wall time and CPU time of `repeat_count` calls of `function`, in seconds."""

    def read_clocks() -> tuple[float, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    durations = []
    for _ in range(repeat_count):
        before = read_clocks()
        function()
        durations.append([after - start for start, after in zip(before, read_clocks(), strict=True)])
    wall, cpu = map(statistics.median, zip(*durations, strict=True))
    return {f"{label}_s": wall, f"{label}_cpu_s": cpu}


def _time_command(label: str, *arguments: str) -> dict[str, float]:
    return _time_function(
        label, lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), 3
    )


def _run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function` in a new process, so that its peak memory is measured separately."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="an image directory, a SigLIP 2 store, or a run on one")
    source.add_argument("--photos", type=int, help="generate a store of this many images, and time only loaded queries")
    parser.add_argument("--scratch", type=Path, help="the directory for the generated store")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="itm-search-", dir=options.scratch) as directory:
        model, vectors_path = options.model or f"{directory}/store", options.model and Path(directory, "vectors.npy")
        if options.photos:
            _run_in_subprocess(generate_store, Path(model), options.photos)
        result = _run_in_subprocess(fill_cache, model, vectors_path) | _run_in_subprocess(time_queries, model)
        if vectors_path:
            result |= _time_command("command", "-m", "itm", "search", model, "red coat", "--device", "cpu")
            result |= _time_command("plain_script", "-c", REFERENCE_SCRIPT, str(vectors_path), "red coat")
    print(json.dumps({key: round(value, 3) for key, value in result.items()}, indent=1))


if __name__ == "__main__":
    main()

"""A pack is a run for distribution. It has no optimizer state, and no path of the machine that trained it.

It opens like any run. `pack.json` lists its files, and distinguishes it from a run that training may still write.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import StringConstraints
from torch import Tensor

from itm.config import to_json_dict
from itm.errors import ItmError, format_list
from itm.files.locking import lock_directory
from itm.files.outputs import check_output_directory
from itm.files.reading import compute_sha256, read_record
from itm.files.writing import write_bytes, write_json
from itm.runs.config import RunConfig
from itm.runs.hub import COMMIT, INDEX, PACK_FILE, PART
from itm.runs.run import Run, write_tensors
from itm.store import Extractor

FORMAT = 1
CARD = "README.md"
UNLOCATED = "a model of its author's"  # Replaces a path or a URL. Its spaces make it an invalid Hub name.


@dataclass(frozen=True)
class _Index:
    files: dict[Annotated[str, StringConstraints(pattern=f"^({PACK_FILE})$")], str | None]  # SHA-256, once written
    format: int = FORMAT


def to_portable_config(config: RunConfig) -> RunConfig:
    """Return `config` without paths and URLs. It also loses `data`, so that training cannot resume a pack."""
    text = config.text and _to_portable_extractor(config.text)
    return replace(config, images=_to_portable_extractor(config.images), text=text, store=None, parent=None, data=None)


def _to_portable_extractor(extractor: Extractor) -> Extractor:
    from itm.extract.bottom_up.download import AUTHORS_URLS  # Too slow for every search's start-up.
    from itm.extract.bottom_up.weights import PUBLISHED_WEIGHTS

    weights, revision = extractor.weights or "", extractor.revision or ""
    if extractor.imported:
        return replace(extractor, weights=None, revision=None)
    if weights == PUBLISHED_WEIGHTS:  # The URL of a private mirror is omitted.
        return replace(extractor, revision=revision if revision in AUTHORS_URLS else None)
    if re.fullmatch(f"({PART}/)?{PART}", weights, re.ASCII) and re.fullmatch(COMMIT, revision):
        return extractor
    return replace(extractor, weights=UNLOCATED, revision=None)


def locate_extractor(extractor: Extractor, candidates: Iterable[Extractor | None], run: Path) -> Extractor:
    """If a pack has only the hash of `extractor`, take its location from the equal one in `candidates`."""
    if extractor.weights != UNLOCATED:
        return extractor
    for other in candidates:
        if other and other.fingerprint == extractor.fingerprint:
            return replace(extractor, weights=other.weights, revision=other.revision)
    raise ItmError(
        f"{run} needs {extractor}, which it cannot download. Get that model from the author, make a store with it "
        "(`extract-images --weights`, `extract-text --encoder`), and point to that with --store."
    )


def is_pack(directory: Path) -> bool:
    return (directory / INDEX).is_file()


def check_destination(directory: Path) -> dict[str, str | None]:
    """Raise unless `directory` is empty or an unmodified pack. Return the files that a new pack replaces."""
    check_output_directory(directory, "pack", INDEX)
    files = read_record(directory / INDEX, _Index, FORMAT).files if is_pack(directory) else {}
    edited = [
        name
        for name, digest in files.items()
        if digest and (directory / name).is_file() and _is_modified(directory, name, digest)
    ]
    if edited:
        raise ItmError(
            f"{format_list(edited)} in {directory} changed after packing, and would be lost. Choose another --out."
        )
    return files


def _is_modified(directory: Path, name: str, digest: str | None) -> bool:
    return not (directory / name).is_file() or compute_sha256(directory / name) != digest


def list_upload_files(directory: Path) -> list[str]:
    """Return the files of the pack in `directory`. Raise if any but the card was modified."""
    files = read_record(directory / INDEX, _Index, FORMAT).files
    if changed := [name for name, digest in files.items() if name != CARD and _is_modified(directory, name, digest)]:
        raise ItmError(
            f"{format_list(changed)} in {directory} changed after packing, or packing was cut short. Pack it again."
        )
    return [*(name for name in files if (directory / name).is_file()), INDEX]


def write_pack(
    source: Run,
    members: Mapping[str, tuple[Mapping[str, Tensor], int | None]],
    metrics: list[dict[str, Any]],
    card: str,
    directory: Path,
) -> list[str]:
    """Write the pack of `source`. `members` has the tensors that the card evaluated, and their steps."""
    pack, config = Run(directory), source.read_config()
    words = None if config.text else source.read_vocabulary()
    files = [CARD, "run.json", "seen.json", "metrics.jsonl", *(["vocabulary.json"] if words else [])]
    files += [pack.get_best_path(name).relative_to(directory).as_posix() for name in members]
    with lock_directory(directory):
        old = check_destination(directory)
        write_json(directory / INDEX, to_json_dict(_Index(dict.fromkeys([*old, *files]))))  # Marks an interrupted pack.
        for name in sorted(old, key=lambda name: name != "run.json"):
            (directory / name).unlink(missing_ok=True)
        for name, (tensors, step) in members.items():
            write_tensors(pack.get_best_path(name), tensors, {"step": step})
        write_bytes(directory / CARD, card.encode())
        write_bytes(
            directory / "metrics.jsonl",
            "".join(f"{json.dumps(line)}\n" for line in _select_card_metrics(metrics)).encode(),
        )
        pack.write_seen_digests(source.read_seen_digests())
        pack.write_config(to_portable_config(config), words)  # Last, since run.json marks the directory as a run.
        write_json(directory / INDEX, to_json_dict(_Index({name: compute_sha256(directory / name) for name in files})))
    return [*files, INDEX]


def _select_card_metrics(metrics: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the validations in `metrics`, and each member's last line, which shows whether it finished."""
    last = {line["model"]: line for line in metrics}
    return [line for line in metrics if "val" in line or line is last[line["model"]]]


def check_download(directory: Path) -> None:
    """Check a downloaded run, and remove its paths and URLs, since `push` may not have uploaded it."""
    run = Run(directory)
    config = run.read_config()
    if missing := [member.name for member in config.members if not run.get_best_path(member.name).is_file()]:
        raise ItmError(
            f"{directory} has no weights for {format_list(missing)}. Ask its author to send it with `itm push`."
        )
    try:
        run.describe_unfinished(), run.read_seen_digests(), config.text or run.read_vocabulary()
    except (KeyError, TypeError, FileNotFoundError) as error:
        raise ItmError(f"{directory} is corrupt ({error}). Ask its author to send it with `itm push`.") from error
    run.write_config(to_portable_config(config), None)

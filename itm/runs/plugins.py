"""Records the version and source hash of each plug-in that a run uses, and detects later changes."""

import ast
import hashlib
import io
import json
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path

from itm.errors import format_list
from itm.extract.detector import DETECTORS
from itm.extract.text import TEXT_ENCODERS
from itm.match.registry import LOSSES, MATCHERS
from itm.progress import log
from itm.runs.config import ADAPTERS, PluginGroup, PluginRecord, RunConfig

_BUILT_IN_NAMES: dict[PluginGroup, set[str]] = {
    "itm.matchers": {*MATCHERS, ADAPTERS},
    "itm.losses": set(LOSSES),
    "itm.detectors": set(DETECTORS),
    "itm.text_encoders": set(TEXT_ENCODERS),
}


def inspect_plugins(config: RunConfig) -> list[PluginRecord]:
    """Return the current record of each installed plug-in that `config` names."""
    components: list[tuple[PluginGroup, str]] = [("itm.matchers", member.name) for member in config.members]
    components += [("itm.losses", member.loss.name) for member in config.members if member.loss]
    components.append(("itm.detectors", config.images.kind))
    if config.text:
        components.append(("itm.text_encoders", config.text.kind))
    return [record for group, name in dict.fromkeys(components) if (record := _inspect_plugin(group, name))]


def report_changed_plugins(records: Iterable[PluginRecord], run_directory: Path, consequence: str) -> list[str]:
    """Log a warning, ending in `consequence`, for each installed plug-in that differs from `records`. Return the names.

    A plug-in that is not installed is skipped: it is either not needed, or its lookup raises an error.
    """
    changed_names: list[str] = []
    for stored in records:
        current = _inspect_plugin(stored.group, stored.name)
        if current is None or current == stored:
            continue
        differences = [
            f"its {label} was {before} and is now {after}"
            for label, before, after in (
                (
                    "distribution",
                    f"{stored.distribution} {stored.version}",
                    f"{current.distribution} {current.version}",
                ),
                ("source hash", stored.source_hash, current.source_hash),
            )
            if before != after
        ]
        log.warning(
            f"The plug-in {stored.name!r} ({stored.group}) has changed since it was used for {run_directory}: "
            f"{format_list(differences)}. {consequence} Restore the plug-in, or train into a new --out."
        )
        changed_names.append(stored.name)
    return list(dict.fromkeys(changed_names))


def _inspect_plugin(group: PluginGroup, name: str) -> PluginRecord | None:
    if name in _BUILT_IN_NAMES[group]:
        return None
    entry_point = next(iter(entry_points(group=group, name=name)), None)
    if entry_point is None or entry_point.dist is None:
        return None
    return PluginRecord(group, name, entry_point.dist.name, entry_point.dist.version, _hash_source(entry_point))


def _hash_source(entry_point: EntryPoint) -> str:
    """Hash the module of `entry_point`, and the modules of the same project that it imports, directly or not."""
    digests: dict[str, str] = {}
    pending_names = [entry_point.module]
    while pending_names:
        module_name = pending_names.pop()
        if module_name in digests or not _is_project_module(module_name, entry_point):
            continue
        if path := _find_module_file(module_name):
            package_name = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
            content = path.read_bytes()
            with suppress(SyntaxError, ValueError):  # An extension module, or invalid source, is hashed as bytes.
                source = decode_source(content)
                pending_names += _list_imported_names(ast.parse(source), package_name)
                content = _strip_comments(source).encode()
            digests[module_name] = hashlib.sha256(content).hexdigest()
    return hashlib.sha256(json.dumps([entry_point.attr, sorted(digests.items())]).encode()).hexdigest()[:16]


def _strip_comments(source: str) -> str:
    tokens = tokenize.generate_tokens(io.StringIO(source + "\n").readline)
    return "\0".join(token.string for token in tokens if token.type not in (tokenize.COMMENT, tokenize.NL))


def _list_imported_names(tree: ast.Module, package_name: str) -> Iterator[str]:
    """Yield the absolute name of everything that `tree` imports. Some of the names are attributes, not modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                module_name = resolve_name("." * node.level + (node.module or ""), package_name)
                yield from (module_name, *(f"{module_name}.{alias.name}" for alias in node.names))


def _is_project_module(module_name: str, entry_point: EntryPoint) -> bool:
    """Return whether `module_name` is in the plug-in's package, its distribution or its source directory."""
    top_level_name, plugin_name = module_name.partition(".")[0], entry_point.module.partition(".")[0]
    if top_level_name in (plugin_name, "itm"):
        return top_level_name == plugin_name
    directories, plugin_directories = (
        {path.parent for path in _find_top_level_paths(name)} for name in (top_level_name, plugin_name)
    )
    if not (common_directories := directories & plugin_directories):
        return False
    if any(directory.name in ("site-packages", "dist-packages") for directory in common_directories):
        files = (entry_point.dist and entry_point.dist.files) or ()
        return any(file.parts[0].partition(".")[0] == top_level_name for file in files)
    return True


def _find_top_level_paths(name: str) -> list[Path]:
    """Return the directories of the top-level package `name`, or the file of the module `name`."""
    with suppress(ValueError):  # The module is imported and has no spec.
        if spec := find_spec(name):
            locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
            return list(map(Path, locations))
    return []


def _find_module_file(module_name: str) -> Path | None:
    """Return the file of `module_name`, without importing it or its packages."""
    top_level_name, *parts = module_name.split(".")
    for top_level_path in _find_top_level_paths(top_level_name):
        path = top_level_path.joinpath(*parts)
        for candidate in (path / "__init__.py", path.with_name(f"{path.name}.py") if parts else path):
            if candidate.is_file():
                return candidate
    return None

"""The output of `itm info` as terminal text."""

from typing import Any

from itm.errors import format_count
from itm.views.run_text import describe_run


def format_info(result: dict[str, Any]) -> str:
    sections = {"manifest": _describe_manifest, "store": _describe_store, "run": describe_run}[result["type"]](result)
    width = max(len(label) for label, lines in sections.items() if lines) + 2
    return "\n".join(
        f"{label if index == 0 else '':{width}}{line}"
        for label, lines in sections.items()
        for index, line in enumerate(lines)
    )


def _truncate_lines(lines: list[str], max_count: int = 8) -> list[str]:
    return (
        lines
        if len(lines) <= max_count
        else [*lines[:max_count], f"... and {len(lines) - max_count:,} more; --json lists all"]
    )


def _format_if_nonzero(count: int, template: str = "{:,}") -> list[str]:
    return [template.format(count)] if count else []


def _describe_counts(result: dict[str, Any]) -> dict[str, list[str]]:
    splits = result["splits"].items()
    return {
        "Images": [f"{result['images']:,}"],
        "Captions": [f"{result['captions']:,}"],
        "Negative captions": _format_if_nonzero(result["wrong_captions"]),
        "Groups": _format_if_nonzero(result["groups"]),
        "Classes": _format_if_nonzero(result.get("classes", 0)),
        "Splits": [
            f"{name}: {format_count(counts['images'], 'image')}, {format_count(counts['captions'], 'caption')}"
            for name, counts in splits
        ],
        "Held out": _format_if_nonzero(result.get("held_out", 0), "{:,} of the images in val come from train"),
        "First rows": [f"{row['image']}  {row['split'] or '-'}  {row['caption']!r}" for row in result["first_rows"]],
    }


def _describe_manifest(result: dict[str, Any]) -> dict[str, list[str]]:
    return {
        "Read as": [result["kind"]],
        **_describe_counts(result),
        "Notes": result["notes"],
        "Warnings": _truncate_lines(result["suspicious"]),
        "In two splits": _truncate_lines(
            [f"{image}: {', '.join(names)}" for image, names in result["conflicts"].items()]
        ),
    }


def _describe_store(result: dict[str, Any]) -> dict[str, list[str]]:
    shape = " x ".join(map(str, result["shape"])) + ("" if result["boxes"] else ", no boxes")
    not_encoded_count, unused_count = result["not_encoded"] if result["text"] else 0, result["unused"]
    verified = ", all verified" if result["verified"] else ""
    return {
        **_describe_counts(result),
        "Regions": [f"{result['features']}; {shape}" if result["images"] else "none yet"],
        "Text": [result["text"] or "not encoded"],
        "Not encoded": _format_if_nonzero(not_encoded_count, format_count(not_encoded_count, "caption")),
        "Missing images": _truncate_lines(result["without_photo"], 3),
        "Inactive": _format_if_nonzero(
            unused_count, f"features of {format_count(unused_count, 'image')}; --prune deletes them"
        ),
        "Sources": result["sources"],
        "Size": [f"{result['bytes'] / 1e6:,.0f} MB in {result['files']:,} files{verified}"],
    }

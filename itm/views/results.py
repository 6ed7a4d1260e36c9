"""Search results and explanations as terminal text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from itm.errors import ItmError

MATCH_THRESHOLD = 0.5  # A best hit with a lower confidence is reported as no match.
_JOINERS = "\u200c\u200d"  # These are part of the spelling in Persian, Indic scripts and emoji.


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, which comes from a file and must not control the terminal."""
    return "".join(
        char if char.isprintable() or char in _JOINERS else " " if char.isspace() else ascii(char)[1:-1]
        for char in text
    )


def format_hits(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [f"rank  {'score':>7}  confidence  {'image' if 'image' in rows[0] else 'caption'}"]
    for rank, hit in enumerate(rows, 1):
        image = _shorten_path(hit["path"]) if hit["path"] else hit.get("image") or hit["describes"][0]
        description = image if "image" in hit else f"{hit['caption']}  ({image})"
        if hit.get("unwanted"):
            description += f"  (may show {', '.join(hit['unwanted'])})"
        lines.append(
            f"{rank:>4}  {hit['score']:7.4f}  {hit['confidence']:10.2f}  {escape_control_characters(description)}"
        )
    return "\n".join(lines)


def format_hit_lists(hit_lists: Sequence[Any]) -> str:
    return "\n\n".join(
        f"{escape_control_characters(rows.query)}\n{format_hits(rows) if rows else 'no hits'}" for rows in hit_lists
    )


def list_paths(hit_lists: Sequence[Sequence[Mapping[str, Any]]]) -> list[str]:
    """Return the path of each hit in `hit_lists`, for a pipe that reads one path per line."""
    all_hits = [hit for hit_list in hit_lists for hit in hit_list]
    for hit in all_hits:
        name = escape_control_characters(hit.get("image") or hit["describes"][0])
        if hit["path"] is None:
            raise ItmError(f"The file of {name} is unknown. Give the image directory with --photos DIR.")
        if "\n" in hit["path"]:
            raise ItmError(f"The path of {name} has a line break, so it would be read as two. Use --json.")
    return [hit["path"] for hit in all_hits]


def get_confidence_warning(rows: Sequence[Mapping[str, Any]]) -> str | None:
    if not rows:
        return "No matches."
    return "No match is confident. These are the nearest results." if rows[0]["confidence"] < MATCH_THRESHOLD else None


def _shorten_path(path: str) -> str:
    """Return `path` relative to the working directory, if it is inside it."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path


def format_explanation(result: Mapping[str, Any]) -> str:
    members, label = result["members"], result["label"]
    rows = list(zip(map(escape_control_characters, result["words"]), result["attention"], strict=True))
    if result["whole_query"]:
        rows = [(escape_control_characters(result["caption"]), rows[0][1])]
    member_scores = ", ".join(f"{member['model']} {member['score']:.4f}" for member in members)
    width = max(4, *(len(word) for word, _ in rows))
    lines = [f"Score {result['score']:.4f} ({member_scores if len(members) > 1 else result['model']})"]
    if len(result["terms"]) > 1:
        lines += [f"{value:+9.4f}  {term}" for term, value in result["terms"].items()]
    lines += ["", f"{'word':{width}}  region  {label}{'  box' if result['boxes'] else ''}"]
    for word, row in rows:
        region = row.index(max(row))
        box = " ".join(f"{edge:.0f}" for edge in result["boxes"][region]) if result["boxes"] else ""
        lines.append(f"{word:{width}}  {region:>6}  {row[region]:>{len(label)}.0%}  {box}".rstrip())
    if result["whole_query"] and result["boxes"]:
        box = " ".join(f"{edge:.0f}" for edge in result["box"] or ())
        lines += ["", f"The query is most likely in the box {box}." if box else "No region clearly shows the query."]
    if not result["counts"]:
        lines += ["", "This map shows each word's similarity to the regions. It is not part of the score."]
    return "\n".join(lines)

"""The exception that is shown to users, and formatting functions for its messages."""

from collections.abc import Iterable


class ItmError(Exception):
    """An error that the user can fix. The message names the file, the cause and the fix."""


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `items`, as in 'a, b, c and 7 more'."""
    names = [str(item) for item in items]
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in '1 image' or '8,000 images'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

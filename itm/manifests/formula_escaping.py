"""Reversible escaping of CSV text that a spreadsheet would evaluate as a formula.

A spreadsheet that splits on semicolons or tabs does not honor the quotes of a comma-separated file. A formula can
therefore start after each of those characters and after each line break, as well as at the start of a cell.
"""

import re

_FORMULA_AHEAD = r"""(?=(?:['"]|[^\S\t\r\n])*+[=+\-@＝＋－＠])"""
_UNESCAPED = re.compile(r"(?<![^;\t\r\n])" + _FORMULA_AHEAD)
_ESCAPED = re.compile(r"'(?<![^;\t\r\n]')" + _FORMULA_AHEAD)  # A leading literal makes the search fast.
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


def escape_formulas(text: str) -> str:
    """Insert an apostrophe before each formula in `text`. A signed number is not a formula."""
    return text if _NUMBER.fullmatch(text) else _UNESCAPED.sub("'", text)


def unescape_formulas(text: str) -> str:
    """Invert `escape_formulas`."""
    return _ESCAPED.sub("", text) if "'" in text else text

"""Reads the examples in the documentation."""

import re
from pathlib import Path

REPOSITORY_DIRECTORY = Path(__file__).parents[2]


def read_code_blocks(page_name, language):
    text = (REPOSITORY_DIRECTORY / "docs" / page_name).read_text("utf-8")
    return [code for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL) if kind == language]

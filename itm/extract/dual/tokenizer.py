"""A tokenizer that starts quickly. SigLIP 2's has 580,000 merges, and loading them all would slow a search by half.

Each merge that applies to a text makes a substring of it. So a tokenizer that has only the tokens which are substrings
of a query, and their merges in the same order, gives the same result. An SQLite index finds them.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from tokenizers import Tokenizer

from itm.errors import ItmError
from itm.files.reading import read_json
from itm.files.writing import write_bytes

MIN_INDEXED_BYTES = 10_000_000  # The size of tokenizer.json in bytes from which the index saves time.
MAX_REDUCED_CHARACTERS = 4000  # Texts with a greater total length use the full tokenizer.
_SPACE_NORMALIZER = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class LazyTokenizer:
    """`file` is a tokenizer.json in our cache, whose content never changes."""

    def __init__(self, file: Path, max_tokens: int) -> None:
        self.file, self.max_tokens = file, max_tokens
        self._full_tokenizer: Tokenizer | None = None

    def get_tokenizer(self, texts: Sequence[str]) -> Tokenizer:
        """Return a tokenizer that equals the full one on `texts`."""
        tokenizer = None
        if (
            self._full_tokenizer is None
            and sum(map(len, texts)) <= MAX_REDUCED_CHARACTERS
            and self.file.stat().st_size >= MIN_INDEXED_BYTES
        ):
            with suppress(ItmError, sqlite3.Error):  # The cache may be read-only or corrupt.
                tokenizer = self._build_reduced_tokenizer(texts)
        if tokenizer is None:
            tokenizer = self._full_tokenizer = self._full_tokenizer or Tokenizer.from_file(str(self.file))
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_tokens)
        return tokenizer

    def _build_reduced_tokenizer(self, texts: Sequence[str]) -> Tokenizer | None:
        table = self.file.with_suffix(".sqlite")
        if not table.exists():
            write_bytes(table, _build_token_database(self.file))
        with closing(sqlite3.connect(f"{table.resolve().as_uri()}?immutable=1", uri=True)) as database:
            if not (frame := database.execute("SELECT * FROM frame").fetchone()):
                return None
            config, max_length = json.loads(frame[0]), frame[1]
            texts = [text.replace(" ", "▁") for text in texts]
            substrings = {t[n : n + k] for t in texts for n in range(len(t)) for k in range(1, max_length + 1)}
            substrings_json = json.dumps(list(substrings))
            rows = database.execute(
                "SELECT tokens.* FROM json_each(?) JOIN tokens ON token = value", [substrings_json]
            ).fetchall()
        config["model"]["vocab"] |= {token: token_id for token, token_id, _ in rows}
        config["model"]["merges"] = [pair for _, pair in sorted(merge for row in rows for merge in json.loads(row[2]))]
        return Tokenizer.from_str(json.dumps(config))


def _build_token_database(file: Path) -> bytes:
    """Serialize the tokens, merges and configuration of `file` as SQLite. Only Gemma's kind of BPE gets rows."""
    config = read_json(file)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE frame (config TEXT, longest INT)")
        database.execute("CREATE TABLE tokens (token TEXT PRIMARY KEY, id INT, merges TEXT) WITHOUT ROWID")
        model, splitter = config["model"], (config["pre_tokenizer"] or {"type": "Split"})["type"]
        affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] == "BPE" and config["normalizer"] == _SPACE_NORMALIZER and splitter == "Split" and not affixed:
            vocabulary, merges = model["vocab"], defaultdict(list)
            for rank, pair in enumerate(model["merges"]):
                pair = pair.split(" ") if isinstance(pair, str) else pair
                merges["".join(pair)].append([rank, pair])
            rows = ((token, token_id, json.dumps(merges[token])) for token, token_id in sorted(vocabulary.items()))
            database.executemany("INSERT INTO tokens VALUES (?, ?, ?)", rows)
            special = {model["unk_token"], *(added["content"] for added in config["added_tokens"])}
            base_vocabulary = {
                token: n for token, n in vocabulary.items() if token in special or token.startswith("<0x")
            }
            frame = config | {"model": model | {"vocab": base_vocabulary, "merges": []}}
            database.execute("INSERT INTO frame VALUES (?, ?)", [json.dumps(frame), max(map(len, vocabulary))])
            database.commit()
        return database.serialize()

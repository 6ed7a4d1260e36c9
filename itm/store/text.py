"""`STORE/text/`: the caption tables, and unpadded token states that are looked up by the caption's text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from itm.store.index import Entry, Extractor, Index, Location, read_snapshot
from itm.store.shard import Columns, Shard, Span, compute_checksum, merge_spans, read_spans, to_half
from itm.store.tables import CaptionTable, read_caption_table
from itm.store.writer import Writer


@dataclass(frozen=True)
class TextRows:
    """N captions, each with its own token count T."""

    texts: list[str]
    states: list[np.ndarray]  # [T, H]
    offsets: list[np.ndarray]  # [T, 2]: each token's span of characters.
    pooled: np.ndarray | None = None  # [N, E]: a dual encoder's embedding.


class TextReader:
    """A snapshot of the token states of `store`."""

    def __init__(self, store: Path) -> None:
        self.directory = store / "text"
        read_snapshot(self._open_shards, self.directory)

    def _open_shards(self) -> None:
        self.index = Index.read(self.directory)
        self.shards = [Shard(self.directory, entry) for entry in self.index.shards]
        self._rows = {
            text: (shard, row_index)
            for shard in self.shards
            for row_index, text in enumerate(shard.get_strings("texts"))
        }

    def __contains__(self, text: str) -> bool:
        return text in self._rows

    def get_token_count(self, text: str) -> int:
        """Return the token count of `text`."""
        _, start, stop = _get_token_span(*self._rows[text])
        return stop - start

    def get_checksum(self, text: str) -> int:
        """Return the CRC-32 of the states and offsets of `text`."""
        shard, row_index = self._rows[text]
        return int(shard.small["checksums"][row_index])

    def read(self, texts: Sequence[str]) -> TextRows:
        """Read the rows of `texts`. Captions that are adjacent in a shard share one read for each column."""
        if not texts:
            return TextRows([], [], [])
        rows = [self._rows[text] for text in texts]
        spans = [_get_token_span(shard, row_index) for shard, row_index in rows]
        token_states = read_spans("states", merge_spans(spans))
        boundaries = accumulate((stop - start for _, start, stop in spans), initial=0)
        states = [token_states[start:stop] for start, stop in pairwise(boundaries)]
        offsets = [
            shard.read_cached_column("offsets", int(shard.small["starts"][-1]))[start:stop]
            for shard, start, stop in spans
        ]
        pooled = None
        if "pooled" in rows[0][0]:
            pooled = read_spans("pooled", merge_spans((shard, row_index, row_index + 1) for shard, row_index in rows))
        for index, (shard, row_index) in enumerate(rows):
            if not shard.is_row_verified(row_index):
                shard.verify_row(row_index, states[index], offsets[index], None if pooled is None else pooled[index])
        return TextRows(list(texts), states, offsets, pooled)


def _get_token_span(shard: Shard, row_index: int) -> Span:
    starts = shard.small["starts"]
    return shard, int(starts[row_index]), int(starts[row_index + 1])


class TextWriter(Writer):
    def __init__(self, store: Path) -> None:
        super().__init__(store / "text")

    def write(self, rows: TextRows, slot: int = 0) -> Entry:
        """Write `rows` as a shard for `add` to commit. Shards written before one `add` each need their own `slot`."""
        states = [to_half(row, repr(text)) for row, text in zip(rows.states, rows.texts, strict=True)]
        offsets = [row.astype(np.int32) for row in rows.offsets]
        pooled = {} if rows.pooled is None else {"pooled": rows.pooled.astype(np.float32)}
        checksums = [compute_checksum(*row) for row in zip(states, offsets, *pooled.values(), strict=True)]
        columns: Columns = {
            "texts": rows.texts,
            "starts": np.cumsum([0, *map(len, states)]),
            "checksums": np.array(checksums, np.uint32),
            "states": np.concatenate(states),
            "offsets": np.concatenate(offsets),
            **pooled,
        }
        return self._write_shard(columns, None, slot)

    def _read_active_texts(self) -> dict[str, None]:
        """Return the distinct positive and negative captions of the active tables, in order."""
        return dict.fromkeys(text for entry in self.index.tables for _, text in self.read_table(entry).all_rows)

    def find_missing_texts(self) -> list[str]:
        """Return the active captions that have no token states."""
        reader = TextReader(self.store)
        return [text for text in self._read_active_texts() if text not in reader]

    def set_encoder(self, extractor: Extractor, provisional: bool, replacing: bool) -> None:
        """Record `extractor`, and drop corrupt shards. With `replacing`, drop another encoder's provisional states."""
        index = self.index
        if replacing and index.provisional and index.extractor != extractor:
            index.shards = []
        index.provisional = provisional
        self.claim(extractor)
        errors_by_file = self.find_corrupt_files()
        self.drop_files(
            {entry.file: errors_by_file[entry.file] for entry in index.shards if entry.file in errors_by_file}
        )

    def prune_inactive(self) -> None:
        """Delete the retired tables, and the token states that no active caption uses."""
        self.index.retired = []
        self.commit()
        active_texts, reader = self._read_active_texts(), TextReader(self.store)
        for shard in reader.shards:
            texts = [text for text in shard.get_strings("texts") if text in active_texts]
            if len(texts) < shard.entry.rows:
                self.commit([self.write(reader.read(texts))] if texts else [], removed=[shard.entry.file])

    def read_table(self, entry: Entry) -> CaptionTable:
        return read_caption_table(self.directory, entry)

    def stage_table(self, table: CaptionTable, source: Location | None, replacing: Collection[Entry]) -> None:
        """Write `table` for the next `commit`, at the position of `replacing`, because folds depend on the order."""
        entry = self._write_table(f"captions-{self.index.written:05d}", table, len(table.captions), source)
        entry = replace(entry, hashed=not table.has_explicit_splits)
        entries = self.index.tables
        position = next((index for index, old_entry in enumerate(entries) if old_entry in replacing), len(entries))
        later_entries = [old_entry for old_entry in entries[position:] if old_entry not in replacing]
        self.index.tables = [*entries[:position], entry, *later_entries]
        self.index.written += 1

    def retire_tables(self, entries: Collection[Entry]) -> None:
        """Make the tables of `entries` inactive. They are kept until pruning, since their sources may be deleted."""
        self.index.retired += entries
        self.index.tables = [entry for entry in self.index.tables if entry not in entries]
        self.index.settled_for = ""
        self.commit()

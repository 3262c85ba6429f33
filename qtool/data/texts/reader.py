"""Sentences or sentence pairs, from a table or from plain lines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from qtool.data import labels, masks
from qtool.data.dataset import Batch
from qtool.data.request import ReadRequest, RunModel
from qtool.data.stream import StreamedDataset
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import folded, numbered_lines
from qtool.data.texts.base import EncodingReader, Entry
from qtool.data.texts.columns import QUERY_NAMES, required_text, text_columns
from qtool.data.texts.outputs import embeds_separately, scores_vocabulary
from qtool.data.texts.tokenizer import TextEncoder


class TextReader(EncodingReader):
    def __init__(
        self,
        source: DataTable | Path,
        encoder: TextEncoder,
        request: ReadRequest,
        run: RunModel | None,
    ) -> None:
        """A path is a file with one text a line."""
        self._table = table = source if isinstance(source, DataTable) else None
        self._path = source.path if isinstance(source, DataTable) else source
        super().__init__(self._path, encoder, request)
        self._encoding = request.options.encoding
        self.files = table.files if table else (self._path,)
        self._columns, label = text_columns(table, request) if table else ([], None)
        writes = bool(request.stated.generates)
        self._is_split = len(self._columns) == 2 and (writes or embeds_separately(request))
        if table is None:
            self.count = sum(1 for _ in numbered_lines(self._path, self._encoding))
        else:
            self.count = table.count * (2 if self._is_split else 1)
        is_joined = len(self._columns) == 2 and not self._is_split
        encoder.truncate(pairs=is_joined)
        self._length = encoder.length or (None if writes else self._longest())
        if table and label is not None and request.with_labels and not (writes and self._is_split):
            read = labels.read_transcripts if writes else labels.read_labels
            self.use_labels(read(table, label, request))
        if self._is_split:
            self.groups = np.arange(self.count) // 2
            self.labels = None if self.labels is None else self.labels.astype(np.float64).repeat(2)
        elif table and is_joined:
            self._note_pairs(table, request)
        self._ids_are_labels = self._hides_tokens = False
        if self.count and not writes and scores_vocabulary(request, encoder.vocabulary_size):
            is_masked = self._is_masked_model(request, run)
            # A folder with modules holds an embedder, which reads whole texts.
            self._hides_tokens = is_masked and encoder.can_hide and not request.side_files.modules()
            self._ids_are_labels = request.with_labels and (self._hides_tokens or not is_masked)
        self.inferred = (*self._choices(request), *self.inferred)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        found = zip(indices, self.entries(indices), strict=True)
        while chunk := dict(islice(found, size if self._length else 1)):
            encodings = list(map(self.encode, chunk.values()))
            length = self._length or len(encodings[0])
            feeds, targets, mask = self.encoder.arrays(encodings, length, hide=self._hides_tokens)
            own = None if self.labels is None else self.labels[list(chunk)]
            own = own.astype(str) if own is not None and own.dtype == object else own
            names = tuple(entry.name for entry in chunk.values())
            yield Batch(feeds, names, targets if self._ids_are_labels else own, mask)

    def entries(self, indices: Sequence[int]) -> Iterator[Entry]:
        table, wanted = self._table, indices if isinstance(indices, range) else set(indices)
        if table is None:
            lines = enumerate(numbered_lines(self._path, self._encoding))
            found = (Entry(f"line {n}", (text,)) for index, (n, text) in lines if index in wanted)
            yield from islice(found, len(indices))
            return
        positions = sorted({index // 2 for index in indices}) if self._is_split else indices
        for position, row in zip(positions, table.rows(self._columns, positions), strict=True):
            name, texts = table.name_of(row), [required_text(table, row, c) for c in self._columns]
            if self._is_split:
                halves = (half for half in (0, 1) if 2 * position + half in wanted)
                yield from (Entry(name, (texts[half],)) for half in halves)
            else:
                yield Entry(name, tuple(texts))

    def _longest(self) -> int | None:
        """One length for the whole file, so that no result depends on the batch size."""
        if not self.encoder.masks:  # padding would change the results
            return None
        longest = 0
        for entry in self.entries(range(self.count)):
            if (longest := max(longest, len(self.encode(entry)))) >= self.encoder.limit:
                break
        return longest

    def _note_pairs(self, table: DataTable, request: ReadRequest) -> None:
        """Rows of one score that repeat their query, with differing labels, are rankings."""
        self.hints = replace(self.hints, holds="pairs")
        first = folded(table.header[self._columns[0]]) if table.header else ""
        if self.labels is None or first not in QUERY_NAMES or request.score_widths[:1] != [1]:
            return
        numbers: dict[int, int] = {}
        queries = (hash(entry.texts[0]) for entry in self.entries(range(self.count)))
        groups = np.array([numbers.setdefault(query, len(numbers)) for query in queries])
        lowest = np.full(len(numbers), np.inf)
        np.minimum.at(lowest, groups, self.labels)
        if 2 * len(np.unique(groups[self.labels > lowest[groups]])) >= len(numbers):
            self.groups, self.hints = groups, replace(self.hints, holds="rankings")
            self.inferred += ("Rows with the same query are ranked together.",)

    def _is_masked_model(self, request: ReadRequest, run: RunModel | None) -> bool:
        if run is None:
            return False
        (first,) = StreamedDataset(self, request.inputs, [0]).batches(1)
        return masks.sees_later_tokens(run, first.feeds, self.encoder.ids, request.outputs[0].name)

    def _choices(self, request: ReadRequest) -> Iterator[str]:
        options = request.options
        if self._table:
            yield from self._table.inferred
            if not options.columns:
                yield f"The text is {self._table.named(self._columns)} of {self._path}."
        if len(self._columns) == 2 and not options.pairs:
            yield (
                "Each text of a pair is a sample, since the model "
                + ("writes text." if request.stated.generates else "gives embeddings.")
                if self._is_split
                else "A pair of texts is one sample, since the model gives only a few scores."
            )
        yield from self.encoder.inferred
        if self._hides_tokens:
            yield "The model fills in masked words, so one token in seven is masked."
        elif self._ids_are_labels:
            yield "The labels are the text's own tokens, since the model scores every word."

"""Text for a language model: running text cut into windows, or conversations."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.data.dataset import Batch
from qtool.data.details import Shown
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.data.tables.cells import as_text
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import lines_of
from qtool.data.texts.chat import ChatTemplate, chat_columns, messages_in
from qtool.data.texts.columns import text_columns
from qtool.data.texts.tokenizer import TextEncoder

WINDOW_TOKENS = 256
USUAL_WINDOWS = 64
MOST_TOKENS = 1 << 22
"""No more of a corpus is read. They are kept in memory, at four bytes each."""

_CHUNK_CHARACTERS = 1 << 16


class WindowReader(Reader):
    usual_samples = USUAL_WINDOWS

    def __init__(
        self, source: DataTable | Path, encoder: TextEncoder, request: ReadRequest
    ) -> None:
        table = source if isinstance(source, DataTable) else None
        path = source.path if isinstance(source, DataTable) else source
        self.where, self.files = str(path), table.files if table else (path,)
        self.settings, self._encoder = encoder.files, encoder
        self._length = encoder.length or min(WINDOW_TOKENS, encoder.limit)
        self._tokens, self._ends = array("i"), [0]
        if table and (columns := chat_columns(table, request)):
            template, self._lead = ChatTemplate(request.side_files), list[int]()
            chats = (
                template(messages_in(table, row, columns), table.place(row))
                for row in table.rows(columns)
            )
            self._add_each(chats)
            self.inferred = (
                f"Each row of {path} is a conversation, written by the chat template.",
            )
        else:
            self._lead = encoder.leading_ids()
            self._add_running(
                _rows(table, request) if table else lines_of(path, request.options.encoding)
            )
            self.inferred = (f"The text of {path} is cut into windows of {self._length} tokens.",)
        self.count = len(self._ends) - 1
        if len(self._tokens) >= MOST_TOKENS:
            self.inferred += (f"Only its first {len(self._tokens):,} tokens are read.",)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for index in indices:
            yield Batch(
                {self._encoder.ids: np.array([self._window(index)])}, (f"window {index + 1}",)
            )

    def show(self, index: int) -> Shown:
        return Shown((self._encoder.decode(self._window(index)),))

    def _window(self, index: int) -> list[int]:
        return [*self._lead, *self._tokens[self._ends[index] : self._ends[index + 1]]]

    def _add_each(self, texts: Iterable[str]) -> None:
        """A conversation that is longer than a window goes on in the next."""
        for text in texts:
            start = len(self._tokens)
            self._tokens.extend(self._encoder.plain_ids(text, self.where))
            end = len(self._tokens)
            self._ends += range(start + self._length, end - 1, self._length)
            self._ends += [end] * (end > start)
            if end >= MOST_TOKENS:
                return

    def _add_running(self, lines: Iterable[str]) -> None:
        """What is left after the last whole window is dropped, unless there is nothing else."""
        for chunk in _chunks(lines):
            self._tokens.extend(self._encoder.plain_ids(chunk, self.where))
            if len(self._tokens) >= MOST_TOKENS:
                break
        step, total = max(self._length - len(self._lead), 1), len(self._tokens)
        self._ends += list(range(step, total + 1, step)) or [total] * (total > 1)


def _rows(table: DataTable, request: ReadRequest) -> Iterator[str]:
    columns = text_columns(table, request)[0]
    for row in table.rows(columns):
        yield from (f"{text}\n" for column in columns if (text := as_text(row.cells[column])))


def _chunks(lines: Iterable[str]) -> Iterator[str]:
    held, size = [], 0
    for line in lines:
        held.append(line)
        if (size := size + len(line)) >= _CHUNK_CHARACTERS:
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)

"""JSON Lines, or a JSON list of objects, as rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from qtool.data.conform import listing
from qtool.data.tables.cells import Row, is_nested, tidied
from qtool.data.textfiles import folded, numbered_lines, parse_json, read_json
from qtool.errors import QtoolError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class JsonRecords:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        self.nested: set[int] = set()
        columns: dict[str, int] = {}
        for key, value in (item for _, record in self._records() for item in record.items()):
            columns.setdefault(key, len(columns))
            self.nested |= {columns[key]} if is_nested(value) else set()
        self.header, self.width = list(columns), len(columns)

    def rows(self) -> Iterator[Row]:
        for number, record in self._records():
            yield Row(number, [tidied(record.get(key)) for key in self.header])

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in self._values():
            if not isinstance(record, dict):
                raise QtoolError(
                    f'{self._path}: record {number} is not an object, such as {{"a": 1}}.'
                )
            fields = {folded(key): value for key, value in record.items()}
            if len(fields) < len(record):
                raise QtoolError(
                    f"{self._path}: record {number} has two fields whose names differ only in case "
                    f"or spacing: {listing(record)}. Rename one."
                )
            yield number, fields

    def _values(self) -> Iterable[tuple[int, Any]]:
        path, encoding = self._path, self._encoding
        first = next(numbered_lines(path, encoding), (0, ""))[1]
        if first.startswith("[") or first == "{" or '"paragraphs"' in first:
            document = read_json(path, encoding)
            return enumerate(document if isinstance(document, list) else self._within(document), 1)
        lines = numbered_lines(path, encoding)
        return ((n, parse_json(line, f"{path}, line {n}")) for n, line in lines)

    def _within(self, document: dict[str, Any]) -> list[Any]:
        """SQuAD's own files nest questions in paragraphs, and paragraphs in articles."""
        if not isinstance(articles := document.get("data"), list):
            return [document]
        if not any(isinstance(each, dict) and "paragraphs" in each for each in articles):
            return articles
        try:
            return [
                {**question, "context": paragraph["context"]}
                for article in articles
                for paragraph in article["paragraphs"]
                for question in paragraph["qas"]
            ]
        except (KeyError, TypeError):
            raise QtoolError(
                f"{self._path} is not laid out as SQuAD is. Each article needs `paragraphs`, and "
                "each paragraph a `context` and a list of `qas`."
            ) from None

"""Conversations, and the folder's template that turns one into the text that the model reads."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from qtool.data.request import ReadRequest
from qtool.data.stated import SideFiles
from qtool.data.tables.cells import Row, as_text, is_list
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import lines_of
from qtool.errors import QtoolError, brief

CHAT_NAMES = ("messages", "conversations", "conversation")
TURN_NAMES = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))

_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
_TRAINING_TAGS = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")
_SOME_DAY = datetime(2025, 1, 1)  # the same data must give the same tokens tomorrow

Message = dict[str, Any]


def chat_columns(table: DataTable, request: ReadRequest) -> list[int] | None:
    """One with lists of messages, or one for the user's turn and one for the answer."""
    if given := request.options.columns:
        columns = [table.column(name, "--columns") for name in given]
        return columns if len(columns) == 1 and columns[0] in table.nested else None
    for names in (*((name,) for name in CHAT_NAMES), *TURN_NAMES):
        found = [column for name in names if (column := table.find([name])) is not None]
        if len(found) == len(names):
            more = table.find(["input"]) if names[0] == "instruction" else None
            return found if more is None else [found[0], more, found[1]]
    return None


def messages_in(table: DataTable, row: Row, columns: Sequence[int]) -> list[Message]:
    cells = [row.cells[column] for column in columns]
    if len(cells) > 1 and not any(isinstance(cell, list) for cell in cells):
        asked = "\n\n".join(filter(None, map(as_text, cells[:-1])))
        answer = as_text(cells[-1])
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    with suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
        lists = (
            json.loads(cell) if isinstance(cell, str) and is_list(cell) else cell for cell in cells
        )
        if messages := [_message(item) for each in lists for item in each]:
            return messages
    raise QtoolError(
        f"{table.place(row)}: cannot read the conversation. Give a list of messages, such as "
        '[{"role": "user", "content": "Hello"}].'
    )


def _message(item: dict[str, Any]) -> Message:
    if "from" in item and "role" not in item:
        return {"role": _ROLES.get(item["from"], item["from"]), "content": item["value"]}
    return {"content": "", **{k: x for k, x in item.items() if x is not None}, "role": item["role"]}


class ChatTemplate:
    """It is code from the model's folder, so it runs in Jinja's sandbox."""

    def __init__(self, files: SideFiles) -> None:
        from jinja2 import TemplateError, sandbox

        settings = files.settings("tokenizer_config.json")
        path, source = files.find("chat_template.jinja"), settings.get("chat_template")
        if isinstance(source, list):  # several, each with a name
            named = (x for x in source if isinstance(x, dict) and x.get("name") == "default")
            source = next(named, {}).get("template")
        source = "".join(lines_of(path)) if path else source
        if not isinstance(source, str):
            raise QtoolError(
                "The data holds conversations, but the model's folder has no chat template. Add "
                "its chat_template.jinja, or name a column of plain text with --columns."
            )
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False, **how}
        )
        markers = {
            k: x.get("content") if isinstance(x, dict) else x
            for k, x in settings.items()
            if k.endswith("_token")
        }
        names = {"raise_exception": _refuse, "strftime_now": _SOME_DAY.strftime, **markers}
        try:
            self._template = environment.from_string(
                _TRAINING_TAGS.sub(r"{#\1 \3#}", source), names
            )
        except TemplateError as error:
            raise QtoolError(f"The model's chat template is damaged: {brief(error)}") from error

    def __call__(self, messages: list[Message], where: str) -> str:
        ends_in_question = messages[-1]["role"] != "assistant"
        try:
            return self._template.render(messages=messages, add_generation_prompt=ends_in_question)
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything
            raise QtoolError(
                f"{where}: the chat template refuses the conversation ({brief(error, 200)}). "
                "Fix or remove that row."
            ) from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)

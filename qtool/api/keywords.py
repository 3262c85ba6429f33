"""The exported functions take the commands' options as keywords."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qtool.errors import QtoolError, suggestion


def gather(keywords: Mapping[str, Any], *kinds: type[Any]) -> list[Any]:
    """One of each dataclass, from the keywords that name its fields."""
    fields = [[field.name for field in dataclasses.fields(kind) if field.init] for kind in kinds]
    known = [name for names in fields for name in names]
    for name in keywords:
        if name not in known:
            raise QtoolError(f"There is no option {name!r}.{suggestion(name, known)}")
    return [
        kind(**{name: keywords[name] for name in names if name in keywords})
        for kind, names in zip(kinds, fields, strict=True)
    ]

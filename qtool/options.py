"""Options are declared once, as the fields of frozen dataclasses.

A field's name, type and default, with the help given to `option`, make its command-line flag, its
config key and its Python keyword, and the check of all three. `--help` imports this module and
every group of options, so none of them may import a heavy library.
"""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from qtool.errors import QtoolError, suggestion

_SCALARS: dict[Any, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a finite number"),
    str: (str, "text"),
    Path: (str | os.PathLike, "a path"),
}
"""What Python may give for each type, and how an error calls it."""
_BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


@dataclass(frozen=True)
class Option:
    name: str
    type: Any
    """bool, int, float, str, Path, a Literal or a Callable; or tuples and unions of those."""
    default: Any
    help: str
    metavar: str | None = None
    flag: str = ""
    """The name with dashes, unless it is given. A switch that starts on is `--x/--no-x`."""
    section: str = "Options"
    envvar: str | None = None
    separators: str = ""
    """Between a tuple's items on the command line. With none, the flag is repeated."""
    prepare: Callable[[Any], Any] | None = None
    """Turns another form that Python may give into the declared type."""
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    @property
    def is_repeatable(self) -> bool:
        return get_origin(self.type) is tuple and not self.separators

    def checked(self, given: Any) -> Any:
        """The value as the declared type. One item may stand for a tuple of one."""
        if given is None and self.is_repeatable:
            return ()
        flag, bounds = self.flag.partition("/")[0], {b: getattr(self, b) for b in _BOUNDS}
        try:
            value = _as_type(self.type, self.prepare(given) if self.prepare else given)
        except (ValueError, OverflowError):
            near = suggestion(str(given), _choices(self.type))
            near += f" The form is {flag} {self.metavar}." if self.separators else ""
            raise QtoolError(f"{flag} takes {_in_words(self.type)}, not {given!r}.{near}") from None
        bounds = {name: limit for name, limit in bounds.items() if limit is not None}
        items = value if isinstance(value, tuple) else [] if value is None else [value]
        if not all(_BOUNDS[name](x, limit) for name, limit in bounds.items() for x in items):
            limits = " and ".join(f"{name.replace('_', ' ')} {x}" for name, x in bounds.items())
            raise QtoolError(f"{flag} must be {limits}, not {given}.")
        return value


def option(default: Any, help: str, metavar: str | None = None, **settings: Any) -> Any:
    """A field of a group of `Options`. `settings` are fields of `Option`."""
    settings |= {"help": help, "metavar": metavar}
    return dataclasses.field(default=default, metadata=settings)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. Making one checks its values."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))


def options_of(group: type[Options]) -> dict[str, Option]:
    """By name: a group's own options, then those that it inherits."""
    types, fields = get_type_hints(group), {f.name: f for f in dataclasses.fields(group)}
    names = (name for base in group.__mro__ for name in vars(base) if name in fields)
    found = {}
    for field in (fields[name] for name in names if fields[name].init):
        dashed = field.name.replace("_", "-")
        flag = f"--{dashed}/--no-{dashed}" if field.default is True else f"--{dashed}"
        settings: dict[str, Any] = {"flag": flag, **field.metadata}
        found[field.name] = Option(field.name, types[field.name], field.default, **settings)
    return found


def gather(keywords: Mapping[str, Any], *groups: type[Options]) -> list[Any]:
    """One of each group, from the keywords that name its options."""
    known = [name for group in groups for name in options_of(group)]
    for name in keywords:
        if name not in known:
            raise QtoolError(f"There is no option {name!r}.{suggestion(name, known)}")
    return [
        group(**{k: keywords[k] for k in options_of(group) if k in keywords}) for group in groups
    ]


def alternatives(kind: Any) -> list[Any]:
    """The types of a union, without None."""
    kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return [each for each in kinds if each is not NoneType]


def _as_type(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    if origin in (Union, UnionType):
        for part in parts:
            with suppress(ValueError):
                return _as_type(part, value)
    elif origin is tuple:
        is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        items = tuple(_as_type(parts[0], item) for item in (value if is_many else [value]))
        if parts[-1] is ... or len(items) == len(parts):
            return items
    elif origin is Literal:
        if isinstance(value, str) and value in parts:
            return value
    elif kind in _SCALARS:
        is_right = isinstance(value, _SCALARS[kind][0]) and isinstance(value, bool) == (
            kind is bool
        )
        if is_right and (kind is not float or math.isfinite(value)):
            return kind(value)
    elif isinstance(value, origin or kind):
        return value
    raise ValueError


def _choices(kind: Any) -> list[str]:
    return [x for each in alternatives(kind) if get_origin(each) is Literal for x in get_args(each)]


def _in_words(kind: Any) -> str:
    words = []
    for each in alternatives(kind):
        origin, parts = get_origin(each), get_args(each)
        if origin is tuple:
            words.append(f"{_in_words(parts[0])}, or a list of those" if ... in parts else "a pair")
        elif origin is Literal:
            words.append(f"one of {', '.join(parts)}")
        else:
            words.append(_SCALARS[each][1] if each in _SCALARS else "a function")
    return " or ".join(dict.fromkeys(words))

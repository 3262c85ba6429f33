"""The built-in metrics. Each registers itself in its own file of this package."""

import functools
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from qtool.evaluation import metrics

if TYPE_CHECKING:
    from qtool.evaluation.metrics.base import Metric
    from qtool.evaluation.metrics.reading import Reading

_Class = TypeVar("_Class", bound="type[Metric]")

NO_FINITE_VALUE = "no sample gave the float model a finite value. Check the labels"


class Need(NamedTuple):
    """Something that a metric needs of the output or the labels."""

    what: str
    """Completes "The metric needs ..."."""
    is_met: "Callable[[Reading], bool]"


@dataclass(frozen=True)
class Definition:
    metric: "type[Metric]"
    name: str
    task: str
    aliases: tuple[str, ...] = ()
    pattern: str | None = None
    """The names of a family, such as topK."""
    needs_labels: "bool | Callable[[Reading], bool]" = True
    takes_text_labels: bool = False
    needs: tuple[Need, ...] = ()
    undefined_since: str = NO_FINITE_VALUE
    """Why the data may leave it without a value."""


_registered: dict[str, Definition] = {}


def register(name: str, task: str, **traits: Any) -> Callable[[_Class], _Class]:
    """Decorates a metric's class, once for each name. `traits` are fields of `Definition`."""

    def decorate(metric: _Class) -> _Class:
        _registered[name] = Definition(metric, name, task, **traits)
        return metric

    return decorate


def listed_names() -> list[str]:
    """Read from the files' text, since `--help` cannot wait for them to import NumPy."""
    files = (file for folder in metrics.__path__ for file in sorted(Path(folder).glob("*.py")))
    text = "".join(file.read_text("utf-8") for file in files)
    return re.findall(r'^@register\(\s*"(\w+)"', text, re.MULTILINE)


@functools.cache
def definitions() -> list[Definition]:
    """In the same order in every process, so that workers' results merge."""
    for module in pkgutil.iter_modules(metrics.__path__, f"{metrics.__name__}."):
        import_module(module.name)
    return sorted(_registered.values(), key=lambda x: (repr(x.metric), x.name))


def find(name: str) -> Definition | None:
    """The built-in metric with this canonical name."""
    return next((x for x in definitions() if re.fullmatch(x.pattern or x.name, name)), None)


def task_of(name: str) -> str | None:
    return found.task if (found := find(name)) else None


def canonical(name: str) -> str:
    """A built-in metric's name as the report spells it; any other name as it is."""
    key = re.sub(r"^top_|@", lambda m: m[0].strip("_@"), name.lower().replace("-", "_"))
    key = next((x.name for x in definitions() if key in x.aliases), key)
    return key if find(key) else name


def undefined(name: str) -> str:
    cause = found.undefined_since if (found := find(name)) else NO_FINITE_VALUE
    return f"{name} is undefined, since {cause}."

"""Users' own functions, named as `module:function` or `path/to/file.py:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from qtool.errors import QtoolError, brief, suggestion


def resolve(name: str, option: str) -> Callable[..., Any]:
    """Import the function that the user gave to `option`. This runs the module's code."""
    where, _, function = name.rpartition(":")
    module = _module(name, option)
    found = getattr(module, function, None)
    if not callable(found):
        public = (key for key in vars(module) if not key.startswith("_"))
        raise QtoolError(
            f"{option}: {where} has no function {function!r}.{suggestion(function, public)}"
        )
    return found  # type: ignore[no-any-return]


def source_files(name: str, option: str) -> list[Path]:
    """The file that the user named, and the one that defines the function if that is another."""
    home = inspect.getmodule(resolve(name, option))
    files = (getattr(module, "__file__", None) for module in (_module(name, option), home))
    return [Path(file) for file in files if file]


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """A hook that fails or exits is bad input: neither a bug in qtool nor a failed gate."""
    try:
        yield
    except QtoolError:
        raise
    except (Exception, SystemExit) as error:
        raise QtoolError(
            f"{what} failed with {type(error).__name__}: {brief(error)}. "
            "QTOOL_DEBUG=1 shows the traceback."
        ) from error


def _module(name: str, option: str) -> ModuleType:
    where, _, function = name.rpartition(":")
    if not where or not function.isidentifier():
        raise QtoolError(f"{option} takes module:function or file.py:function, not {name!r}.")
    with users_code(f"{option} {name}"):
        return _import_file(Path(where)) if where.endswith(".py") else _import_module(where)


def _import_module(name: str) -> ModuleType:
    _search_also(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve(strict=True)
    name = f"_qtool_hook_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        _search_also(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_also(folder: Path) -> None:
    # Last, so that a user's file cannot shadow a library that qtool imports later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()

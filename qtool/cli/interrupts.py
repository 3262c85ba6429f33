"""Ctrl-C and a polite kill, as one `KeyboardInterrupt` that no library can turn into an error."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


@contextmanager
def interruptible() -> Iterator[None]:
    """A cancelled CI job gets SIGTERM, which would otherwise leave scratch files behind."""
    arrived = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal arrived
        is_first, arrived = not arrived, True
        # A compiled module may crash if its import is interrupted. A second Ctrl-C does not wait.
        if is_first and (importing := _outermost_import(frame)):
            _interrupt_after(importing)
        else:
            raise KeyboardInterrupt

    def report(lost: Any, usual: Any = sys.unraisablehook) -> None:
        if isinstance(lost.exc_value, KeyboardInterrupt):  # it arrived inside a finalizer
            _interrupt_after(None)
        else:
            usual(lost)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            sys.unraisablehook = report
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            yield
        except Exception as error:
            if arrived:
                raise KeyboardInterrupt from error
            raise


def _outermost_import(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame and frame.f_globals.get("__name__") != "qtool.cli.app":
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            found = frame
        frame = frame.f_back
    return found


def _interrupt_after(awaited: FrameType | None) -> None:
    """Raise when this frame returns, or at the next call if there is none."""

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if (frame is awaited and event == "return") if awaited else event == "call":
            raise KeyboardInterrupt  # which also removes this function

    sys.setprofile(watch)

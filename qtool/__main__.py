"""The `qtool` program. It guards the start-up, before the command line can guard itself."""

import os
import signal
import sys


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Before and after a command there is nothing to clean up.
        signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
    _fill_closed_streams()
    try:
        _run()
    except SystemExit as stop:
        _set_final_status(stop.code if isinstance(stop.code, int) else 0)
        raise


def _run() -> None:
    from qtool.errors import OUT_OF_MEMORY, Status, is_out_of_memory

    try:
        _set_final_status(Status.BAD_INPUT)
        from qtool import cli
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        os.write(2, f"Error: {OUT_OF_MEMORY}\n".encode())
        sys.exit(Status.BAD_INPUT)
    cli.main()


def _fill_closed_streams() -> None:
    """Otherwise the next file opened takes the stream's number, and libraries print into it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8"))


def _set_final_status(status: int) -> None:
    """When NumPy's OpenBLAS meets a memory limit, it calls C's `exit(1)`: a failed gate's status.

    C runs its exit handlers from last to first, so the status that was set last is the one used.
    """
    if sys.platform == "linux":
        import resource

        limits = (
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        )
        if any(limit != resource.RLIM_INFINITY for limit in limits):
            import ctypes

            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)


if __name__ == "__main__":
    main()

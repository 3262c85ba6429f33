"""A Dask cluster as qtool uses it: send models, hand out shares, take back results in order."""

import io
import logging
import secrets
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import islice
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import dask.config
from distributed import Client, Future, KilledWorker, LocalCluster, WorkerPlugin

from qtool import __version__, progress
from qtool.cluster.worker import Copy, Job, Piece, run_share
from qtool.data.dataset import Dataset
from qtool.data.shares import shares_of
from qtool.errors import QtoolError, brief
from qtool.files import uninterrupted
from qtool.graph.load import ModelFile
from qtool.kernels.cpus import available_cpus

LOCAL = "local"
PATIENCE_SECONDS = 120
"""How long a cluster may have no worker at all."""

_CONNECT_SECONDS = 15
_POLL_SECONDS = 1.0
_PIECE_BYTES = 32 << 20
_SHARES_PER_WORKER = 4
_LEAST_SHARES = 8  # so that workers that are still starting find some
_MAX_LOCAL_WORKERS = 8  # each holds the model
_CHECKED_FILES = 100

Result = TypeVar("Result")
Start = Callable[[Sequence[Path], int], Callable[[range], Result]]


class Cluster(ExitStack):
    """Connects at first use. Leaving the `with` block removes all that it sent."""

    def __init__(self, address: str, threads: int | None = None) -> None:
        super().__init__()
        self._address, self._threads = address, threads
        self._sent: dict[str, Copy] = {}

    def spread(
        self, description: str, start: Start[Result], models: Sequence[ModelFile], dataset: Dataset
    ) -> Iterator[Result]:
        """Each share's result, once and in order. Dask redoes what a lost worker held."""
        with (
            self._failures(),
            ExitStack() as cleanup,
            progress.task(description, len(dataset)) as advance,
        ):
            count = max(_SHARES_PER_WORKER * len(self._client.nthreads()), _LEAST_SHARES)
            shares = shares_of(len(dataset), count, models[0].inputs)
            job = self._register(self._job(start, models, dataset), cleanup)
            coming = (self._client.submit(run_share, job, share, pure=False) for share in shares)
            # Results wait on the workers until their turn, so only some are asked for at a time.
            waiting = deque(islice(coming, count // 2))
            cleanup.callback(waiting.clear)
            for share in shares:
                yield self._result(waiting.popleft())
                waiting.extend(islice(coming, 1))
                advance(len(share))

    @cached_property
    def _client(self) -> Client:
        log = logging.getLogger("distributed")
        self.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        try:
            target = self._start_locally() if self._address == LOCAL else self._address
            client = Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise QtoolError(
                f"Cannot reach the cluster {self._address!r}: {brief(error)}. Give a running "
                "scheduler's address, such as tcp://HOST:8786, or `local`."
            ) from error
        self.callback(client.close)
        return client

    def _start_locally(self) -> LocalCluster:
        cpus = available_cpus()
        workers = min(max(cpus // (self._threads or 1), 1), _MAX_LOCAL_WORKERS)
        self._threads = self._threads or cpus // workers
        with uninterrupted(), _ctrl_c_kept_from_children():  # Dask cannot close half a cluster
            cluster = local_cluster(workers)
            self.callback(uninterrupted()(cluster.close))
        return cluster

    def _job(self, start: Start[Any], models: Sequence[ModelFile], dataset: Dataset) -> Job:
        pickled = io.BytesIO()
        try:
            _AbsolutePaths(pickled).dump(start)
        except Exception as error:  # whatever the caller's own objects raise
            raise QtoolError(
                f"The data or a metric cannot be sent to the workers: {brief(error)}. "
                "Give files, arrays or a --loader."
            ) from error
        needed = (file for file in dataset.files[:_CHECKED_FILES] if file not in dataset.settings)
        files = list(filter(Path.is_file, needed))
        return Job(
            __version__,
            [self._send(model) for model in models],
            {str(file.absolute()): file.stat().st_size for file in files},
            self._threads,
            pickled.getvalue(),
        )

    def _send(self, model: ModelFile) -> Copy:
        if self._address == LOCAL:
            return Copy([str(model.path.absolute())], None)
        if model.sha256 not in self._sent:
            folder = _fresh_name()
            names = [path.relative_to(model.path.parent).as_posix() for path in model.files]
            for path, name in zip(model.files, names, strict=True):
                with path.open("rb") as file:
                    for offset in range(0, max(path.stat().st_size, 1), _PIECE_BYTES):
                        self._register(Piece(folder, name, offset, file.read(_PIECE_BYTES)), self)
            self._sent[model.sha256] = Copy([f"{folder}/{name}" for name in names], model.sha256)
        return self._sent[model.sha256]

    def _register(self, plugin: WorkerPlugin, cleanup: ExitStack, retries: int = 2) -> str:
        name = _fresh_name()
        cleanup.callback(self._unregister, name)
        try:
            self._client.register_plugin(plugin, name=name)
        except ImportError as error:
            raise QtoolError(
                f"A worker cannot load qtool ({brief(error)}). "
                "Install qtool[cluster] on the scheduler and on every worker."
            ) from error
        except OSError:
            if not retries:
                raise
            return self._register(plugin, cleanup, retries - 1)  # a worker may just have died
        return name

    def _unregister(self, name: str) -> None:
        with suppress(Exception):  # the cluster may be gone, and that error is already on its way
            if self._client.status == "running":
                self._client.unregister_worker_plugin(name)

    def _result(self, future: "Future[Any]") -> Any:
        deadline, seconds = time.monotonic() + PATIENCE_SECONDS, _POLL_SECONDS
        while True:
            try:
                return future.result(timeout=seconds)
            except TimeoutError:
                if future.status == "error":
                    raise
            # The timeout also cuts a transfer short, so the next one gets longer.
            is_ready = future.status == "finished"
            seconds = 4 * seconds if is_ready else _POLL_SECONDS
            if is_ready or self._client.nthreads():
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise QtoolError(
                    f"The cluster {self._address} has had no worker for {PATIENCE_SECONDS} s. "
                    f"Start some with `dask worker {self._address}`."
                )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise QtoolError(
                "One share of the data brought down every worker that tried it. "
                "Give the workers more memory, or run without --cluster to see the cause."
            ) from error
        except Exception as error:
            # A client that has lost its scheduler fails in many ways.
            is_cut_off = "_client" in vars(self) and self._client.status != "running"
            if not is_cut_off and not isinstance(error, OSError | CancelledError):
                raise
            raise QtoolError(
                f"The cluster {self._address} failed: {brief(error)}. "
                "Check its scheduler and its workers' disks, and run again."
            ) from error


def local_cluster(workers: int) -> LocalCluster:
    """Worker processes that listen on loopback alone, and serve no web page.

    Unless it is told the host, and the protocol in this form, Dask looks for the machine's
    address by opening a socket towards a public one.
    """
    pages = {f"distributed.{node}.http.routes": () for node in ("scheduler", "worker")}
    with dask.config.set(pages):
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=None,
            silence_logs=logging.CRITICAL,
        )


@contextmanager
def _ctrl_c_kept_from_children() -> Iterator[None]:
    """A terminal sends it to the workers too, and each would print a traceback.

    The threads and processes that start in the block inherit its mask, and keep it.
    """
    with ExitStack() as restore:
        if sys.platform != "win32":
            resource_tracker.ensure_running()  # left until later, its start would lift the mask
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


class _AbsolutePaths(cloudpickle.Pickler):  # type: ignore[misc]
    """A worker has its own working directory."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Path):
            return Path, (str(obj.absolute()),)
        return super().reducer_override(obj)


def _fresh_name() -> str:
    return f"qtool-{secrets.token_hex(8)}"

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import dask.config
import distributed
import psutil
import pytest

import qtool
from qtool.cluster import connection
from qtool.cluster.worker import Piece
from qtool.data.sources import open_dataset
from qtool.data.stream import StreamedDataset
from qtool.graph.load import load_model
from tests.data.helpers import written
from tests.generation.kit import contents
from tests.generation.models import FIRST, LATER, MERGED, genai, sentences, seq2seq

CNN = Path(__file__).parents[2] / "sample_models" / "cnn"
FLOAT, DATA, SAMPLES = CNN / "model.onnx", CNN / "eval.npz", 64

# Stands in for Dask's address helper, here and in every worker, and opens no socket.
NO_PROBE = """
import pathlib, distributed.utils
distributed.utils._get_ip = lambda *a, **k: pathlib.Path({!r}).touch() or "127.0.0.1"
"""


class Deadly(StreamedDataset):
    """Kills the first worker that gets halfway through a share in the middle of the data."""

    def __init__(self, dataset, marker):
        super().__init__(dataset._reader, dataset._inputs, dataset._indices)
        self._marker = marker

    def subset(self, indices):
        part = super().subset(indices)
        is_share = isinstance(indices, range) and indices.start > 0
        return Deadly(part, self._marker) if is_share else part

    def batches(self, size):
        for batch in super().batches(size):
            yield batch
            if "36" in batch.names and not self._marker.exists():
                self._marker.touch()
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


@pytest.fixture(scope="module", autouse=True)
def probed(tmp_path_factory):
    marker = tmp_path_factory.mktemp("probe") / "called"
    script = NO_PROBE.format(str(marker))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed.utils, "_get_ip", distributed.utils._get_ip)
        exec(script)
        with dask.config.set({"distributed.worker.preload": [script]}):
            yield marker


@pytest.fixture(autouse=True)
def nothing_asks_for_the_machines_address(probed):
    yield
    assert not probed.exists()


@pytest.fixture(scope="module")
def cluster(probed):
    with connection.local_cluster(2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def data():
    return open_dataset(DATA, load_model(FLOAT).inputs).subset(range(SAMPLES))


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    qtool.calibrate(FLOAT, data, folder / "model.calib")
    qtool.quantize(FLOAT, folder / "int8.onnx", calibration=folder / "model.calib")
    return folder


def test_a_killed_worker_changes_no_calibration(cluster, data, alone, tmp_path):
    deadly, output = Deadly(data, tmp_path / "killed"), tmp_path / "model.calib"
    qtool.calibrate(FLOAT, deadly, output, cluster=cluster.scheduler_address)
    assert (tmp_path / "killed").exists()
    assert output.read_bytes() == (alone / "model.calib").read_bytes()


def test_a_killed_worker_changes_no_evaluation(cluster, data, alone, tmp_path, monkeypatch):
    sent, register = [], distributed.Client.register_plugin

    def spy(client, plugin, name):
        sent.extend([plugin.file] if isinstance(plugin, Piece) else [])
        return register(client, plugin, name=name)

    monkeypatch.setattr(distributed.Client, "register_plugin", spy)
    options = {"layers": True, "layer_samples": 4, "batch_size": 2}
    expected = qtool.evaluate(FLOAT, alone / "int8.onnx", data, **options)
    deadly, address = Deadly(data, tmp_path / "killed"), cluster.scheduler_address
    found = qtool.evaluate(FLOAT, alone / "int8.onnx", deadly, cluster=address, **options)

    assert (tmp_path / "killed").exists()
    assert found.data.samples == SAMPLES
    assert (found.metrics, found.changes) == (expected.metrics, expected.changes)
    assert found.outputs["logits"].agreement == expected.outputs["logits"].agreement
    assert found.outputs["logits"].sqnr_db == pytest.approx(expected.outputs["logits"].sqnr_db)
    assert found.coverage == expected.coverage
    costs = [{x.name: x.output_sqnr_db for x in report.layers} for report in (found, expected)]
    assert costs[0] == pytest.approx(costs[1])
    assert sent == ["model.onnx", "int8.onnx"]
    assert not [name for name in cluster.scheduler.worker_plugins if name.startswith("qtool")]


def test_workers_need_the_data_but_not_the_model(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_PIECE_BYTES", FLOAT.stat().st_size // 3)
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA, "data.npz")
    make_job = connection.Cluster._job

    def calibrate_without(vanishing):
        def job(*arguments):
            made = make_job(*arguments)
            os.remove(vanishing)
            return made

        shutil.copy(FLOAT, "model.onnx")
        monkeypatch.setattr(connection.Cluster, "_job", job)
        address = cluster.scheduler_address
        return qtool.calibrate("model.onnx", "data.npz", samples=8, cluster=address)

    assert calibrate_without("model.onnx").samples == 8
    with pytest.raises(qtool.QtoolError, match=r"data\.npz is missing"):
        calibrate_without("data.npz")


@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
def test_workers_take_a_generative_models_folder(cluster, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(connection, "_MAX_LOCAL_WORKERS", 1)
    model, source = tmp_path / "model", written(tmp_path / "d.txt", "\n".join(sentences(24)))
    genai(model) if kind == "decoder" else seq2seq(model, (MERGED, FIRST, LATER))
    options = {"data": source, "weights": "int4", "eval_samples": 6, "threads": 1}
    expected = qtool.quantize(model, tmp_path / "alone", **options)
    address = "local" if kind == "decoder" else cluster.scheduler_address
    found = qtool.quantize(model, tmp_path / "spread", cluster=address, **options)
    assert contents(tmp_path / "spread") == contents(tmp_path / "alone")
    assert {name: x.quantized for name, x in found.metrics.items()} == pytest.approx(
        {name: x.quantized for name, x in expected.metrics.items()}
    )
    assert [x.texts for x in found.changes.listed] == [x.texts for x in expected.changes.listed]


def test_a_damaged_copy_of_the_model_is_noticed(cluster, data, monkeypatch):
    def zeroed(folder, file, offset, content):
        return Piece(folder, file, offset, content[:9000] + bytes(8) + content[9008:])

    monkeypatch.setattr(connection, "Piece", zeroed)
    with pytest.raises(qtool.QtoolError, match="damaged copy"):
        qtool.calibrate(FLOAT, data, cluster=cluster.scheduler_address)


def test_a_result_may_take_longer_to_fetch_than_one_poll(cluster, data, monkeypatch):
    fetch, timeouts = distributed.Future.result, []

    def slow(future, timeout):
        future.exception()
        timeouts.append(timeout)
        assert len(timeouts) < 50
        if timeout < 10:
            raise TimeoutError
        return fetch(future, timeout)

    monkeypatch.setattr(distributed.Future, "result", slow)
    assert qtool.calibrate(FLOAT, data, samples=2, cluster=cluster.scheduler_address).samples == 2


def test_a_client_that_was_cut_off_between_passes_is_no_bug(cluster, data):
    with connection.Cluster(cluster.scheduler_address) as ours:
        ours._client.close()
        with pytest.raises(qtool.QtoolError, match="Check its scheduler"):
            next(ours.spread("Working", print, [load_model(FLOAT)], data))


def test_it_listens_on_loopback_alone(cluster):
    processes = [psutil.Process(), *psutil.Process().children()]
    sockets = [s for p in processes for s in p.net_connections() if s.status == "LISTEN"]
    assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}


def test_local_starts_its_own_workers(data, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_MAX_LOCAL_WORKERS", 1)
    qtool.calibrate(FLOAT, data, tmp_path / "model.calib", cluster="local")
    assert (tmp_path / "model.calib").read_bytes() == (alone / "model.calib").read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no process groups to signal")
def test_ctrl_c_while_local_workers_start_prints_no_traceback(tmp_path, request):
    started, preload = tmp_path / "started", tmp_path / "preload.py"
    preload.write_text(
        NO_PROBE.format(str(tmp_path / "probed"))
        + f"import time\npathlib.Path({str(started)!r}).touch()\ntime.sleep(1)\n"
    )
    command = [sys.executable, "-m", "qtool", "calibrate", FLOAT, "--data", DATA, "-q"]
    command += ["--cluster", "local", "--threads", "1024", "-o", tmp_path / "model.calib"]
    env = {**os.environ, "DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(preload)])}
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, start_new_session=True) as run:
        while run.poll() is None and not started.exists():
            time.sleep(0.01)
        os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        printed = run.communicate(timeout=120)[1]
    assert (run.returncode, printed) == (130, b"Interrupted.\n")
    assert not (tmp_path / "probed").exists()


def test_a_cluster_without_workers_is_given_up(data, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0)
    with connection.local_cluster(0) as empty, pytest.raises(qtool.QtoolError, match="no worker"):
        qtool.calibrate(FLOAT, data, cluster=empty.scheduler_address)


def test_an_address_with_no_scheduler_is_bad_input(data, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(qtool.QtoolError, match="Cannot reach"):
            qtool.calibrate(FLOAT, data, cluster=f"tcp://127.0.0.1:{ours.getsockname()[1]}")

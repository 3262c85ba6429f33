"""Timing models on qtool's engine and in other runtimes, side by side."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from qtool.api.bench_decoders import PROMPT_TOKENS, SINGLE_TOKENS, Reader, median_speeds, one_round
from qtool.api.data import open_data_for
from qtool.api.options import BenchOptions
from qtool.api.shapes import Sizes, check_names, parse_shapes, usual_shape, with_sizes
from qtool.data.conform import is_attention_mask
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource
from qtool.engine.decoder import Decoder
from qtool.engine.decoding.interface import Interface
from qtool.engine.decoding.outside import OutsideCache, other_inputs
from qtool.engine.session import Session
from qtool.errors import QtoolError
from qtool.evaluation.latency import LEAST_CALLS, take_turns
from qtool.evaluation.runners import Runner, openvino_runner
from qtool.graph.load import ModelFile, load_model
from qtool.graph.save import open_file_in_ort
from qtool.kernels.bandwidth import read_bandwidth
from qtool.kernels.cpus import cpu_name
from qtool.notices import warn
from qtool.options import gather
from qtool.signature import Array, Feeds, TensorSpec


@dataclass(frozen=True)
class Entry:
    model: str
    engine: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    """Of the rounds' medians."""
    load_ms: float


@dataclass(frozen=True)
class DecoderEntry:
    model: str
    engine: str
    prompt_tokens_per_s: float
    tokens_per_s: float
    """One at a time, after the prompt."""
    bandwidth_share: float | None
    """The bytes that those tokens read in a second, over what the memory can give."""
    load_ms: float


@dataclass(frozen=True)
class LayerTime:
    name: str
    kernel: str
    macs: int
    ms: float


@dataclass
class Benchmark:
    cpu: str
    backend: str = ""
    isa: str = ""
    threads: int = 0
    inputs: dict[str, list[str]] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    profiles: dict[str, list[LayerTime]] = field(default_factory=dict)
    decoders: list[DecoderEntry] = field(default_factory=list)
    memory_gb_per_s: float | None = None


def bench(models: Sequence[Path], data: DataSource | None = None, **keywords: Any) -> Benchmark:
    options, data_options = gather(keywords, BenchOptions, DataOptions)
    result, sizes = Benchmark(cpu_name()), parse_shapes(options.shape)
    engines = list(options.runtime) or ["onnxruntime", "openvino", "qtool"]
    if not options.runtime and find_spec("openvino") is None:
        engines.remove("openvino")
    times_calls = data is not None or sizes or options.profile or options.batch_size
    if not times_calls and all(map(_is_decoder, models)):
        _time_decoders(result, models, engines, options)
        return result
    entrants: list[tuple[str, str, float, Runner, Feeds]] = []
    inputs: list[TensorSpec] = []
    for path in dict.fromkeys(models):
        start = time.perf_counter()
        session = Session.using(options, path, options.backend)
        own_load = time.perf_counter() - start
        result.backend, result.isa, result.threads = session.backend, session.isa, session.threads
        file = load_model(path)
        inputs += file.inputs
        feeds = _feeds(file, sizes, options, data, data_options)
        result.inputs[str(path)] = [str(TensorSpec(n, x.dtype, x.shape)) for n, x in feeds.items()]
        session.run(feeds)
        for engine in dict.fromkeys(engines):
            try:
                start = time.perf_counter()
                run = session.run if engine == "qtool" else _peer(engine, file, result, options)
                load = own_load if engine == "qtool" else time.perf_counter() - start
                run(feeds)
                entrants.append((str(path), engine, load, run, feeds))
            except QtoolError as error:
                if options.runtime:
                    raise
                warn(f"{engine} is left out. {error}")
        if options.profile:
            result.profiles[str(path)] = _profile(session, feeds, options.seconds / 2)
    check_names(sizes, inputs)
    rounds = take_turns([entrant[3:] for entrant in entrants], options.seconds)
    for (model, engine, load, _, _), times in zip(entrants, rounds, strict=True):
        low, median, high = np.percentile(times, [25, 50, 75]).tolist()
        result.entries.append(Entry(model, engine, median, (low, high), 1e3 * load))
    return result


def _is_decoder(path: Path) -> bool:
    file = load_model(path)
    interface = Interface.of(file.inputs, file.outputs)
    return interface.is_cached_decoder and not other_inputs(interface)


def reader_of(decoder: Decoder) -> Reader:
    def read(ids: Array, past: int) -> Array:
        if not past:
            decoder.reset()
        return decoder.feed(ids)

    return read


def _time_decoders(
    result: Benchmark, models: Sequence[Path], engines: list[str], options: BenchOptions
) -> None:
    entrants: list[tuple[str, str, float, int | None, Reader]] = []
    for path in dict.fromkeys(models):
        start = time.perf_counter()
        decoder = Decoder(
            path,
            options.threads,
            options.backend,
            device=options.device,
            op_libraries=options.op_libraries,
        )
        own_load = time.perf_counter() - start
        result.backend, result.isa, result.threads = decoder.backend, decoder.isa, decoder.threads
        result.inputs[str(path)] = [
            f"a prompt of {PROMPT_TOKENS} tokens, then {SINGLE_TOKENS} more"
        ]
        file = load_model(path)
        interface = Interface.of(file.inputs, file.outputs)
        for engine in dict.fromkeys(engines):
            read, load = reader_of(decoder), own_load
            size = decoder.bytes_read(PROMPT_TOKENS + SINGLE_TOKENS // 2)
            try:
                if engine != "qtool":
                    start = time.perf_counter()
                    run = _peer(engine, file, result, options)
                    load, size = time.perf_counter() - start, None
                    read = OutsideCache(run, interface, file.path).last_logits
                one_round(read, 2, 1)
                entrants.append((str(path), engine, load, size, read))
            except QtoolError as error:
                if options.runtime or engine == "qtool":
                    raise
                warn(f"{engine} is left out. {error}")
    bandwidth = read_bandwidth(result.threads)
    result.memory_gb_per_s = bandwidth / 1e9
    speeds = median_speeds([entrant[-1] for entrant in entrants], options.seconds)
    for (model, engine, load, size, _), speed in zip(entrants, speeds, strict=True):
        share = size and size * speed.decode / bandwidth
        result.decoders.append(DecoderEntry(model, engine, *speed, share, 1e3 * load))


def _peer(engine: str, file: ModelFile, result: Benchmark, options: BenchOptions) -> Runner:
    resources = replace(options.on("cpu"), threads=result.threads)
    if engine == "openvino":
        return openvino_runner(file, resources)
    stock = {"session.force_spinning_stop": "0"}
    return open_file_in_ort(file, what=str(file.path), resources=resources, config=stock).run


def _profile(session: Session, feeds: Feeds, seconds: float) -> list[LayerTime]:
    """A kernel that runs several times a call, in a Loop for instance, gets one row."""
    runs: defaultdict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    end, count = time.perf_counter() + seconds, 0
    while count < LEAST_CALLS or time.perf_counter() < end:
        for timing in session.profile(feeds):
            runs[timing.name, timing.kernel].append((timing.macs, timing.seconds))
        count += 1
    rows = []
    for (name, kernel), samples in runs.items():
        macs, taken = np.median(np.reshape(samples, (count, -1, 2)).sum(1), 0)
        rows.append(LayerTime(name, kernel, int(macs), 1e3 * float(taken)))
    return rows


def _feeds(
    file: ModelFile,
    sizes: Sizes,
    options: BenchOptions,
    data: DataSource | None,
    data_options: DataOptions,
) -> Feeds:
    batch = options.batch_size or 1
    if data is None:
        return made_up_feeds(file.inputs, sizes, batch)
    if sizes:
        raise QtoolError("--shape is for made-up inputs. With --data, the samples set the shapes.")
    dataset = open_data_for(file, data, data_options, options, with_labels=False)
    return next(iter(dataset.batches(batch))).feeds


def made_up_feeds(inputs: Sequence[TensorSpec], sizes: Sizes, batch: int) -> Feeds:
    random = np.random.default_rng(0)
    return {x.name: _made_up(x, usual_shape(x, batch), random) for x in with_sizes(inputs, sizes)}


def _made_up(spec: TensorSpec, shape: list[int], random: np.random.Generator) -> Array:
    if spec.dtype is None or spec.dtype.kind in "OSU":
        raise QtoolError(f"Cannot make up values for the input {spec}. Give --data.")
    if is_attention_mask(spec.name):
        return np.ones(shape, spec.dtype)
    if spec.dtype.kind in "biu":  # wide integers are usually indices, and any table has two rows
        return np.asarray(random.integers(0, 256 if spec.dtype.itemsize == 1 else 2, shape)).astype(
            spec.dtype
        )
    return np.asarray(random.standard_normal(shape, np.float32), spec.dtype)

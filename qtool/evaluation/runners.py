"""The things that turn feeds into outputs: qtool's engine, ONNX Runtime or OpenVINO."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from qtool import qnn
from qtool.errors import QtoolError, brief
from qtool.evaluation.metadata import Interface, InterfaceCodes, read_metadata
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.results import SIMULATOR, Coverage, EngineInfo
from qtool.generation.model import GenerativeModel
from qtool.generation.runner import Generator
from qtool.graph.load import ModelFile
from qtool.graph.randomness import repeatable_file, seeded
from qtool.graph.save import open_file_in_ort, open_reference, save_model
from qtool.memory import LARGE_MODEL_BYTES, release_memory
from qtool.resources import Resources
from qtool.signature import Array, Feeds

Runner = Callable[[Feeds], Mapping[str, Any]]

_DYNAMIC_OPS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})


@dataclass(frozen=True)
class Engine:
    run: Runner
    """Takes and returns what the float model does, whatever the file's interface."""
    info: EngineInfo
    coverage: Callable[[], Coverage] | None = None
    refused: set[str] | None = None
    """On the NPU: the nodes that it left to the CPU."""


def is_dynamic(file: ModelFile) -> bool:
    return not _DYNAMIC_OPS.isdisjoint(file.op_types)


def float_runner(file: ModelFile, options: EvalOptions) -> Runner:
    if isinstance(file, GenerativeModel):
        return Generator(file, lambda part: float_runner(part, options))
    file = repeatable_file(file)
    resources = options.on(options.float_device)
    # Quantizers from training are computed as they are written, and not fused into integers.
    config = {"session.disable_quant_qdq": "1"}
    session = open_reference(
        file,
        what="the float model",
        resources=resources,
        config=config,
        keep_memory=file.size_bytes <= LARGE_MODEL_BYTES,
    )
    release_memory(file.size_bytes)
    return _with_seeds(session.run, file)


def open_engine(file: ModelFile, options: EvalOptions) -> Engine:
    """A random model draws the same noise here as in `float_runner`."""
    if isinstance(file, GenerativeModel):
        return _generating_engine(file, options)
    engine = _open_file(repeatable_file(file), options)
    release_memory(file.size_bytes)
    return engine


def _open_file(file: ModelFile, options: EvalOptions) -> Engine:
    if options.engine == "qnn":
        resources, isa = options.on("cpu"), SIMULATOR if qnn.is_simulated() else "device"
        npu = open_file_in_ort(file, what="the model for the NPU", resources=resources, on_npu=True)
        info = EngineInfo(name="qnn", backend="htp", isa=isa)
        runner = _with_seeds(with_float_interface(npu.run, file), file)
        return Engine(runner, info, refused=npu.nodes_on_cpu())
    if options.engine != "qtool":
        run = (
            openvino_runner(file, options)
            if options.engine == "openvino"
            else open_file_in_ort(
                file,
                what="the quantized model",
                resources=options.on("cpu"),
                keep_memory=file.size_bytes <= LARGE_MODEL_BYTES // 4,
            ).run
        )
        name, isa = options.engine, platform.machine().lower()
        info = EngineInfo(name=name, backend=name, isa=isa, threads=options.threads)
        return Engine(_with_seeds(with_float_interface(run, file), file), info)

    from qtool.engine.session import Session

    session = Session.using(options.on(options.int8_device), file, options.backend)

    def coverage() -> Coverage:
        counted = session.coverage()
        return Coverage(
            int8_mac_fraction=counted.int8_mac_fraction,
            int8_macs=counted.int8_macs,
            total_macs=counted.total_macs,
        )

    info = EngineInfo(
        name="qtool", backend=session.backend, isa=session.isa, threads=options.threads
    )
    return Engine(_with_seeds(with_float_interface(session.run, file), file), info, coverage)


def _generating_engine(model: GenerativeModel, options: EvalOptions) -> Engine:
    engines = {
        x.path: open_engine(x, options) for x in map(model.by_name.__getitem__, model.roles.used)
    }
    counters = [engine.coverage for engine in engines.values() if engine.coverage]

    def coverage() -> Coverage:
        counts = [count() for count in counters]
        int8, total = sum(x.int8_macs or 0 for x in counts), sum(x.total_macs or 0 for x in counts)
        return Coverage(int8_mac_fraction=int8 / max(total, 1), int8_macs=int8, total_macs=total)

    run = Generator(model, lambda part: engines[part.path].run)
    return Engine(run, engines[model.path].info, coverage if counters else None)


def runners_to_judge(file: ModelFile, engine: Engine, options: EvalOptions) -> dict[str, Runner]:
    """By runtime. Most files are served by ONNX Runtime, so it runs beside qtool's own engine."""
    runners: dict[str, Runner] = {options.engine: engine.run}
    if options.engine == "qtool":
        runners["onnxruntime"] = open_engine(file, replace(options, engine="onnxruntime")).run
    return runners


def with_float_interface(run: Runner, file: ModelFile) -> Runner:
    interface = read_metadata(file, "qtool.interface", Interface)
    if interface is None:
        return run

    def run_on_floats(feeds: Feeds) -> Mapping[str, Any]:
        coded = {n: _encode(feeds[n], c) for n, c in interface.inputs.items() if n in feeds}
        outputs = dict(run(feeds | coded))
        for name in interface.outputs.keys() & outputs.keys():
            codes = interface.outputs[name]
            outputs[name] = (outputs[name].astype(np.float32) - codes.zero_point) * codes.scale
        return outputs

    return run_on_floats


def check_pair(reference: ModelFile, quantized: ModelFile) -> None:
    """Refuse two files that cannot be one model before and after quantization."""
    if reference.is_fully_quantized or (reference.is_quantized and not quantized.is_quantized):
        swapped = "The float model comes first." if not quantized.is_quantized else ""
        raise QtoolError(
            f"{reference.path} is already quantized. {swapped or 'Give the float original.'}"
        )
    interface = read_metadata(quantized, "qtool.interface", Interface) or Interface()
    for kind, ours, theirs, coded in (
        ("inputs", reference.inputs, quantized.inputs, interface.inputs),
        ("outputs", reference.outputs, quantized.outputs, interface.outputs),
    ):
        types = {spec.name: spec.dtype for spec in theirs}
        for spec in ours:
            retyped = spec.name not in coded and _is_float(spec.dtype) != _is_float(
                types.get(spec.name)
            )
            if types.keys() != {spec.name for spec in ours} or retyped:
                raise QtoolError(
                    f"The models have different {kind}: {'; '.join(map(str, ours))} in "
                    f"{reference.path}, and {'; '.join(map(str, theirs))} in {quantized.path}. "
                    "Compare a quantized model with the float model that it was made from."
                )


@cache
def _openvino_core() -> Any:
    """One for the process. Where two overlap, a later Ctrl-C crashes on a freed signal stack."""
    try:
        import openvino
    except ImportError:
        raise QtoolError("--engine openvino needs OpenVINO: pip install openvino") from None
    return openvino.Core()


def openvino_runner(file: ModelFile, resources: Resources) -> Runner:
    if isinstance(file, GenerativeModel):
        return Generator(file, lambda part: openvino_runner(part, resources))
    core = _openvino_core()
    # Left alone, OpenVINO computes floats in bfloat16 on CPUs that have it.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": resources.threads or 0}
    with TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as scratch:
        path = file.path
        if file.differs_from_file:
            save_model(file.model, path := Path(scratch, "model.onnx"))
        try:
            model = core.compile_model(str(path), "CPU", config)
        except Exception as error:
            raise QtoolError(f"OpenVINO cannot load {file.path}: {brief(error)}") from error
    names = [spec.name for spec in file.outputs]

    def run(feeds: Feeds) -> Mapping[str, Any]:
        try:
            return dict(zip(names, model(feeds).to_tuple(), strict=True))
        except Exception as error:
            raise QtoolError(f"OpenVINO cannot run {file.path}: {brief(error)}") from error

    return run


def _with_seeds(run: Runner, file: ModelFile) -> Runner:
    return lambda feeds: run(seeded(feeds, file.model))


def _is_float(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.kind == "f"


def _encode(values: Array, codes: InterfaceCodes) -> Array:
    if values.dtype.kind != "f":
        return values
    limits = np.iinfo(codes.dtype)
    steps = np.rint(values.astype(np.float32) / np.float32(codes.scale)) + codes.zero_point
    return np.asarray(np.clip(steps, limits.min, limits.max), codes.dtype)

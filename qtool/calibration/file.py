"""The calibration file: a zip of one JSON header and a few arrays. See docs/formats.md."""

import json
import math
import zipfile
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from qtool.calibration import correlations, exact_sum
from qtool.calibration.correlations import Correlations, Entry, moments_in
from qtool.calibration.digest import DIGEST_MODULUS, Sketch, shortened
from qtool.calibration.exact_sum import LIMBS
from qtool.calibration.record import Calibration, Part
from qtool.calibration.sensitivity import MOST_OUTPUT_GROUPS, Kind, Sensitivities, is_possible
from qtool.calibration.statistics import MAX_CHANNELS, TensorStatistics
from qtool.data.dataset import Conventions
from qtool.data.limits import check_expansion
from qtool.errors import QtoolError, brief
from qtool.files import atomic_path
from qtool.kernels.statistics import BINS
from qtool.signature import Array

FORMAT_VERSION: Final = 2
MAX_TOTAL_CHANNELS = 1 << 22
_MAX_HEADER_BYTES = 1 << 26
_MAX_COUNT = 1 << 48
_LARGEST = 2.0**64  # a larger value's square is not a float32, so its tensor is not `finite`
_SUM_TOLERANCE, _UNDERFLOW = 0.05, 1e-18
_NPY_HEADER_BYTES = 1024
_CALL_HASH_SHIFT = 204  # version 1 kept the top 52 bits
_SENSITIVITIES = "sensitivities"
_CORRELATIONS = "correlations.bin"
_Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _PartEntry(BaseModel):
    samples: int = Field(gt=0)
    digest: _Sha256
    shard: tuple[int, int] | None


class _TensorEntry(BaseModel):
    axis: int | None = Field(lt=0, ge=-64)
    channels: int = Field(gt=0, le=MAX_CHANNELS)
    elements: int = Field(ge=0, lt=1 << 63)
    finite: bool


class _SensitivityEntry(BaseModel):
    kind: Kind
    name: str
    shape: tuple[PositiveInt, PositiveInt]


class _Measured(BaseModel):
    samples: int = Field(default=0, ge=0)
    outputs: tuple[str, ...] = Field(default=(), max_length=MOST_OUTPUT_GROUPS)
    entries: list[_SensitivityEntry] = []


class _CorrelationEntry(BaseModel):
    channels: int = Field(gt=0, le=correlations.MAX_CHANNELS)
    rows: int = Field(gt=0, lt=_MAX_COUNT)


class _Header(BaseModel):
    format: Literal["qtool-calibration"]
    version: Literal[2]
    model_sha256: _Sha256
    parts: list[_PartEntry] = Field(min_length=1)
    sketch: str
    fill: str | None
    conventions: Conventions = Conventions()
    tensors: dict[str, _TensorEntry]
    sensitivities: _Measured = _Measured()
    correlations: dict[str, _CorrelationEntry] = {}
    generative: bool = False
    shapes: dict[str, tuple[Annotated[int, Field(ge=0, lt=1 << 31)], ...]] = {}


def write_calibration(calibration: Calibration, path: Path) -> None:
    tensors = dict(sorted(calibration.tensors.items()))
    measured = calibration.sensitivities
    effects = dict(sorted(measured.arrays.items()))
    header = _Header(
        format="qtool-calibration",
        version=FORMAT_VERSION,
        model_sha256=calibration.model_sha256,
        parts=[
            _PartEntry(samples=part.samples, digest=f"{part.digest:064x}", shard=part.shard)
            for part in calibration.parts
        ],
        sketch=calibration.sketch.as_text(),
        fill=calibration.fill,
        conventions=calibration.conventions,
        tensors={
            name: _TensorEntry(
                axis=s.axis,
                channels=s.channels,
                elements=s.elements,
                finite=s.finite,
            )
            for name, s in tensors.items()
        },
        correlations={
            name: _CorrelationEntry(channels=entry.channels, rows=entry.rows)
            for name, entry in sorted(calibration.correlations.entries.items())
        },
        generative=calibration.generative,
        shapes=dict(sorted(calibration.shapes.items())),
        sensitivities=_Measured(
            samples=measured.samples,
            outputs=measured.outputs,
            entries=[
                _SensitivityEntry(kind=k, name=n, shape=x.shape) for (k, n), x in effects.items()
            ],
        ),
    )
    with (
        atomic_path(path) as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        # Members opened by name carry no time, so equal statistics give equal bytes.
        with archive.open("header.json", "w") as member:
            member.write(header.model_dump_json(indent=1).encode())
        for name, (dtype, shape) in _layout(header).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                description = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, description)
                own = (getattr(statistics, name) for statistics in tensors.values())
                for part in effects.values() if name == _SENSITIVITIES else own:
                    member.write(part.astype(dtype, copy=False).tobytes())
        if header.correlations:
            with archive.open(_CORRELATIONS, "w", force_zip64=True) as member:
                member.writelines(calibration.correlations.contents())


def read_calibration(path: Path) -> Calibration:
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, archive.infolist(), "Make it again with `qtool calibrate`.")
            header = _read_header(archive, path)
            arrays = {name: _read(archive, name, *form) for name, form in _layout(header).items()}
            calibration = _assemble(header, arrays)
            calibration.correlations = _read_correlations(archive, header)
        return calibration
    except QtoolError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise QtoolError(
            f"Cannot read the calibration {path}: {error.strerror}. Check the path."
        ) from error
    except Exception as error:  # zipfile, zlib, json and numpy each have their own
        raise QtoolError(
            f"{path} is damaged or not a calibration file ({brief(error, 160)}). "
            "Make one with `qtool calibrate`."
        ) from error


def _layout(header: _Header) -> dict[str, tuple[str, tuple[int, ...]]]:
    channels = sum(entry.channels for entry in header.tensors.values())
    effects = sum(math.prod(entry.shape) for entry in header.sensitivities.entries)
    if channels > MAX_TOTAL_CHANNELS or effects > BINS * MAX_TOTAL_CHANNELS:
        raise QtoolError(
            f"The calibration has over {MAX_TOTAL_CHANNELS} channels, which qtool refuses. "
            "Split the model, and quantize each part."
        )
    return {
        "low": ("<f4", (channels,)),
        "high": ("<f4", (channels,)),
        "runners_up": ("<f4", (channels, 2)),
        "sums": ("<i8", (channels, 2, LIMBS)),
        "counts": ("<i8", (channels, 2, BINS)),
        **({_SENSITIVITIES: ("<f4", (effects,))} if effects else {}),
    }


def _read_header(archive: zipfile.ZipFile, path: Path) -> _Header:
    with archive.open("header.json") as member:
        fields = json.loads(member.read(_MAX_HEADER_BYTES))
    if fields["version"] > FORMAT_VERSION:
        raise QtoolError(
            f"{path} is a calibration of format {fields['version']}, and this qtool reads up to "
            f"{FORMAT_VERSION}. Upgrade qtool."
        )
    return _Header.model_validate(_migrated(fields) if fields["version"] == 1 else fields)


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """A version 1 header as version 2.

    Version 1 kept the ranges of some single calls. They gave samples away, and are not read.
    The hashes of those calls become the sketch.
    """
    calls = {c << _CALL_HASH_SHIFT for entry in fields["tensors"].values() for c in entry["calls"]}
    sketch = Sketch.of(map(shortened, calls))
    if len(sketch.hashes) == 1:  # it would say that all samples are equal, so the digest must agree
        samples = sum(part["samples"] for part in fields["parts"])
        digest = sum(int(part["digest"], 16) for part in fields["parts"])
        if (digest - samples * min(calls)) % DIGEST_MODULUS >= samples << _CALL_HASH_SHIFT:
            sketch = Sketch()
    return {**fields, "version": 2, "sketch": sketch.as_text(), "fill": None}


def _read(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> Array:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if not size <= archive.getinfo(f"{name}.npy").file_size <= size + _NPY_HEADER_BYTES:
        raise ValueError(f"{name} has the wrong size")
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
    if (array.dtype, array.shape) != (np.dtype(dtype), shape):
        raise ValueError(f"{name} has the wrong shape or type")
    return array


def _read_correlations(archive: zipfile.ZipFile, header: _Header) -> Correlations:
    found = Correlations()
    if header.correlations:
        with archive.open(_CORRELATIONS) as member:
            for name, listed in header.correlations.items():
                entry = Entry(listed.channels, listed.rows)
                content = member.read(entry.size)
                moments = moments_in(content, entry.channels)
                is_sound = (np.abs(moments) < _LARGEST).all() and (moments[1] >= 0).all()
                if len(content) < entry.size or not is_sound:
                    raise ValueError(f"the correlations of {name!r} are impossible")
                found.add(name, entry, content)
            if member.read(1):
                raise ValueError("its correlations have the wrong size")
    return found


def _assemble(header: _Header, arrays: dict[str, Array]) -> Calibration:
    parts = [Part(part.samples, int(part.digest, 16), part.shard) for part in header.parts]
    shards = [part.shard for part in parts if part.shard]
    if shards and not (
        len(set(shards)) == len(parts) and all(1 <= i <= n == shards[0][1] for i, n in shards)
    ):
        raise ValueError("its shards do not belong together")
    calibration = Calibration(header.model_sha256, parts, generative=header.generative)
    calibration.sketch, calibration.fill = Sketch.from_text(header.sketch), header.fill
    calibration.conventions, calibration.shapes, start = header.conventions, header.shapes, 0
    if _SENSITIVITIES in arrays:
        calibration.sensitivities = _sensitivities(header.sensitivities, arrays.pop(_SENSITIVITIES))
    for name, entry in header.tensors.items():
        own = {key: array[start : start + entry.channels] for key, array in arrays.items()}
        statistics = TensorStatistics(
            entry.axis, **own, elements=entry.elements, finite=entry.finite
        )
        if entry.finite and not _is_possible(statistics):
            raise ValueError(f"the statistics of {name!r} are impossible")
        calibration.tensors[name], start = statistics, start + entry.channels
    return calibration


def _sensitivities(measured: _Measured, numbers: Array) -> Sensitivities:
    ends = np.cumsum([math.prod(entry.shape) for entry in measured.entries])
    parts = zip(measured.entries, np.split(numbers, ends[:-1]), strict=True)
    arrays = {(entry.kind, entry.name): part.reshape(entry.shape) for entry, part in parts}
    if not all(is_possible(kind, array) for (kind, _), array in arrays.items()):
        raise ValueError("its sensitivities are impossible")
    return Sensitivities(measured.samples, measured.outputs, arrays)


@np.errstate(all="ignore")
def _is_possible(statistics: TensorStatistics) -> bool:
    """Whether some data could give them, which is all that planning relies on."""
    low, high, counts = statistics.low, statistics.high, statistics.counts
    peak = np.maximum(-low, high).astype(np.float64)
    mean, power = exact_sum.value(statistics.sums).T / counts.sum((1, 2))
    slack = _SUM_TOLERANCE * peak + _UNDERFLOW
    seconds = statistics.runners_up.T
    conditions = (
        (low <= high) & (peak < _LARGEST),
        (counts >= 0) & (counts < _MAX_COUNT),
        (low - slack <= mean) & (mean <= high + slack),
        (power >= 0) & (power <= (peak + slack) ** 2),
        np.isinf(seconds) | ((low <= seconds) & (seconds <= high)),
    )
    return all(condition.all() for condition in conditions)

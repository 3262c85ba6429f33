"""Seeded damage to bytes, to JSON, and to the arrays and members of NumPy and calibration files."""

import io
import json
import math
import re
import zipfile
from random import Random
from typing import Any

import numpy as np

INTEGERS = (0, 1, -1, 2, 3, -2, 5, 8, 17, 255, -128, 1 << 31, -(1 << 31), 1 << 40, (1 << 63) - 1)
FLOATS = (0.0, -0.0, -1.0, 1e-45, 1e-30, 1e30, 3e38, -3e38, math.inf, -math.inf, math.nan)
TEXTS = ("", "x", "[/b]<b>\x1b[2J", "\0", "../x", "é" * 300, "nan", "1e999", "-1", '"', ",")

_TYPES = ("?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", ">f4", "f8", "c8", "S3", "U2", "M8[s]")


def damage_bytes(content: bytes, random: Random) -> bytes:
    data = bytearray(content)
    for _ in range(random.choice((1, 1, 2, 8))):
        # Headers and directories lie at the ends.
        near = random.randrange(min(len(data), 200) + 1)
        at = random.choice((random.randrange(len(data) + 1), near, len(data) - near))
        size, other = random.randint(1, 16), random.randrange(len(data) + 1)
        match random.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[other : other + size]
            case 3:
                data[at : at + 4] = random.choice((b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f"))
            case _:
                data[at : at + 1] = bytes(b ^ 1 << random.randrange(8) for b in data[at : at + 1])
    return bytes(data)


def damage_json(value: Any, random: Random) -> Any:
    if not isinstance(value, dict | list) or not value or random.random() < 0.05:
        near = (value + 1, value - 1) * 8 if isinstance(value, int) else ()
        return random.choice((*INTEGERS, *FLOATS[5:], *TEXTS[:4], *near, None, False, [], {}))
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and "tensors" in value and random.random() < 0.7:
        key = "tensors"
    match random.randrange(10):
        case 0:
            del value[key]
        case 1 if isinstance(value, list):
            value.append(value[key])
        case 1:
            other = random.choice(list(value))
            value[key], value[other] = value[other], value[key]
        case 2 if isinstance(value, dict):
            return {"renamed" if name == key else name: item for name, item in value.items()}
        case _:
            value[key] = damage_json(value[key], random)
    return value


def damage_values(array: np.ndarray, random: Random) -> np.ndarray:
    """One value, a run of them or all, in the same shape and type."""
    flat = array.flatten()
    with np.errstate(all="ignore"):
        value = np.array(random.choice(FLOATS if flat.dtype.kind == "f" else INTEGERS))
        start = random.randrange(flat.size + 1)
        where = random.choice((slice(start - 1, start), slice(start, start + 200), slice(None)))
        flat[where] = value.astype(flat.dtype)
    return flat.reshape(array.shape)


def damage_array(array: np.ndarray, random: Random) -> np.ndarray:
    match random.randrange(12):
        case 0:
            return array[None]
        case 1:
            return array.ravel()
        case 2:
            return array.T
        case 3 if array.ndim:
            axis = random.randrange(array.ndim)
            return array.take(range(random.randrange(array.shape[axis] + 1)), axis)
        case 4 if array.size:
            return np.array(array.flat[0])
        case 5 if array.ndim:
            return array.repeat(2, random.randrange(array.ndim))
        case 6:
            with np.errstate(all="ignore"):
                return np.nan_to_num(array).astype("i8").astype(random.choice(_TYPES))
    return damage_values(array, random)


def damage_file(content: bytes, suffix: str, random: Random) -> bytes:
    """Mostly inside the container, since a checksum catches all else at once."""
    if random.random() < 0.2:
        return damage_bytes(content, random)
    if suffix in (".npz", ".calib"):
        return _damage_archive(content, random)
    if suffix == ".npy":
        return _damage_npy(content, random)
    if suffix == ".json":
        return json.dumps(damage_json(json.loads(content), random)).encode()
    if suffix in (".csv", ".jsonl"):
        words = re.split(r"([^\w.]+)", content.decode())
        words[random.randrange(len(words))] = str(random.choice((*TEXTS, *INTEGERS, *FLOATS)))
        return "".join(words).encode()
    return damage_bytes(content, random)


def _damage_archive(content: bytes, random: Random) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        compression = archive.infolist()[0].compress_type
    name = random.choice([*members, *(n for n in members if n.endswith(".json") for _ in range(3))])
    member = members.pop(name)
    match random.randrange(20):
        case 0:
            pass
        case 1:
            members[random.choice(TEXTS[1:]) + ".npy"] = member
        case _:
            members[name] = damage_file(member, name[name.rindex(".") :], random)
    with zipfile.ZipFile(result := io.BytesIO(), "w", compression) as archive:
        for name, member in members.items():
            with archive.open(name, "w") as stream:
                stream.write(member)
    return result.getvalue()


def _damage_npy(content: bytes, random: Random) -> bytes:
    array, result = np.load(io.BytesIO(content)), io.BytesIO()
    if random.random() < 0.8:
        np.save(result, damage_array(array, random))
        return result.getvalue()
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    shape = list(array.shape)
    shape[random.randrange(len(shape))] = random.choice(INTEGERS)
    types = [{"descr": descr} for descr in ("|O", "|V0", [("a", "<f4")], "(2,)f2")]
    header |= random.choice([*[{"shape": tuple(shape)}] * 4, {"fortran_order": True}, *types])
    np.lib.format.write_array_header_1_0(result, header)
    return result.getvalue() + array.tobytes()

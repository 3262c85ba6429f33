"""Seeded damage to an ONNX model's structure, which random bytes seldom reach."""

import json
from collections.abc import Iterator
from contextlib import suppress
from random import Random

import onnx
from onnx import helper, numpy_helper

from fuzz.damage import (
    FLOATS,
    INTEGERS,
    TEXTS,
    damage_array,
    damage_bytes,
    damage_json,
    damage_values,
)

_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Div", "Relu", "Reshape", "Gather")
_OPERATORS += ("Identity", "Constant", "If", "Expand", "Tile", "Split", "DequantizeLinear", "Nope")
_ATTRIBUTES = ("axis", "axes", "group", "pads", "strides", "dilations", "kernel_shape", "perm")
_ATTRIBUTES += ("transA", "transB", "alpha", "auto_pad", "ceil_mode", "block_size", "to", "value")
_TYPE_CODES = (0, 1, 2, 3, 6, 7, 8, 9, 10, 11, 14, 16, 17, 22, 99)


def damage_model(content: bytes, random: Random) -> bytes:
    if random.random() < 0.15:
        return damage_bytes(content, random)
    model = onnx.ModelProto.FromString(content)
    ways = (_attribute, _attribute, _values, _values, _tensor, _wiring, _node, _port, _header)
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        with suppress(IndexError, ValueError, TypeError, KeyError):  # nothing left to damage
            random.choice(ways)(model, random)
    return model.SerializeToString()


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for owner in (*_graphs(model.graph), *model.functions) for node in owner.node]


def _any_name(model: onnx.ModelProto, random: Random) -> str:
    names = [name for node in _nodes(model) for name in (*node.input, *node.output)]
    return random.choice(names if random.random() < 0.8 else ("", "missing"))


def _attribute(model: onnx.ModelProto, random: Random) -> None:
    node = random.choice([node for node in _nodes(model) for _ in range(1 + len(node.attribute))])
    number, real = random.choice(INTEGERS), random.choice(FLOATS)
    numbers = [random.choice(INTEGERS[:9]) for _ in range(random.randint(1, 5))]
    value = random.choice((number, number, numbers, real, random.choice(TEXTS), "SAME_UPPER"))
    if not node.attribute or random.random() < 0.25:
        node.attribute.append(helper.make_attribute(random.choice(_ATTRIBUTES), value))
        return
    attribute = random.choice(node.attribute)
    match random.randrange(8):
        case 0:
            node.attribute.remove(attribute)
        case 1:
            attribute.CopyFrom(helper.make_attribute(attribute.name, value))
        case 2:
            attribute.ref_attr_name = "outer"
        case 3 if attribute.ints:
            attribute.ints[:] = numbers
        case _ if attribute.ints:
            attribute.ints[random.randrange(len(attribute.ints))] = number
        case _ if attribute.type == attribute.FLOAT:
            attribute.f = real
        case _:
            attribute.i = number


def _values(model: onnx.ModelProto, random: Random) -> None:
    tensor = random.choice(model.graph.initializer)
    if tensor.data_location != tensor.EXTERNAL:
        damage = random.choice((damage_values, damage_array))
        array = damage(numpy_helper.to_array(tensor), random)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _tensor(model: onnx.ModelProto, random: Random) -> None:
    tensor = random.choice(model.graph.initializer)
    match random.randrange(6):
        case 0:
            tensor.data_type = random.choice(_TYPE_CODES)
        case 1:
            at = random.randrange(len(tensor.dims) + 1)
            tensor.dims[at : at + 1] = [random.choice(INTEGERS)]
        case 2:
            tensor.dims.reverse()
        case 3:
            tensor.raw_data = tensor.raw_data[: random.randrange(len(tensor.raw_data) + 1)]
        case 4:
            tensor.name = _any_name(model, random)
        case 5:
            tensor.data_location = tensor.EXTERNAL
            location = random.choice((*TEXTS, ".", *["damaged.onnx"] * 10))
            tensor.external_data.add(key="location", value=location)
            key = random.choice(("offset", "length"))
            tensor.external_data.add(key=key, value=str(random.choice((*INTEGERS, "x"))))


def _wiring(model: onnx.ModelProto, random: Random) -> None:
    node = random.choice(_nodes(model))
    names = random.choice((node.input, node.input, node.output))
    match random.randrange(5):
        case 0:
            del names[-1:]
        case 1:
            names.append(_any_name(model, random))
        case 2:
            names.reverse()
        case _:
            names[random.choice(range(len(names)))] = _any_name(model, random)


def _node(model: onnx.ModelProto, random: Random) -> None:
    node, other = (random.choice(_nodes(model)) for _ in range(2))
    match random.randrange(6):
        case 0:
            node.domain = random.choice(("com.microsoft", "ai.onnx", "local", "qtool", "x"))
        case 1:
            node.name = random.choice((other.name, *TEXTS))
        case 2:
            node.op_type, node.domain = other.op_type, other.domain
        case 3:
            model.graph.node.append(node)
        case _:
            node.op_type = random.choice(_OPERATORS)


def _port(model: onnx.ModelProto, random: Random) -> None:
    graph = random.choice(list(_graphs(model.graph)))
    ports = random.choice((graph.input, graph.output))
    port = random.choice(ports)
    tensor = port.type.tensor_type
    match random.randrange(9):
        case 0:
            tensor.elem_type = random.choice(_TYPE_CODES)
        case 1:
            random.choice((lambda: port.ClearField("type"), lambda: tensor.ClearField("shape")))()
        case 2:
            del tensor.shape.dim[-1:]
        case 3:
            port.name = _any_name(model, random)
        case 4:
            ports.append(port)
            ports[-1].name = _any_name(model, random)
        case 5:
            graph.value_info.append(port)
            graph.value_info[-1].name = _any_name(model, random)
        case 6:
            ports.remove(port)
        case _:
            random.choice(tensor.shape.dim).dim_value = random.choice(INTEGERS)


def _header(model: onnx.ModelProto, random: Random) -> None:
    match random.randrange(6):
        case 0:
            model.ir_version = random.choice(INTEGERS)
        case 1 | 2:
            random.choice(model.opset_import).version = random.choice((*INTEGERS, 9, 13, 21))
        case 3:
            random.choice(model.opset_import).domain = random.choice(("ai.onnx", "x"))
        case _ if model.metadata_props:
            entry = random.choice(model.metadata_props)
            entry.value = json.dumps(damage_json(json.loads(entry.value), random))
        case _:
            key = random.choice(("qtool.plan", "qtool.interface", "names"))
            model.metadata_props.add(key=key, value=random.choice(TEXTS))

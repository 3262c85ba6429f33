"""A broken pass is named and is our bug. A broken model is not blamed on a pass."""

import onnx
import onnx_ir as ir
import pytest

import qtool
from qtool.graph import normalise
from tests.quantization.kinds import rows


def raises(editor):
    raise IndexError("out of range")


def loses_a_weight(editor):
    del editor.model.graph.initializers["W"]


def renames_the_output(editor):
    editor.model.graph.outputs[0].name = "z"


def retypes_the_input(editor):
    editor.model.graph.inputs[0].type = ir.TensorType(ir.DataType.DOUBLE)


def writes_an_unknown_attribute(editor):
    editor.model.graph[0].attributes["size"] = ir.AttrInt64("size", 1)


def gives_a_weight_the_wrong_shape(editor):
    editor.model.graph[0].replace_input_with(1, editor.ints("wrong", 1, 2, 3))
    return True


@pytest.mark.parametrize(
    "broken",
    [
        raises,
        loses_a_weight,
        renames_the_output,
        retypes_the_input,
        writes_an_unknown_attribute,
        gives_a_weight_the_wrong_shape,
    ],
)
def test_a_broken_pass_is_named(tmp_path, monkeypatch, broken):
    *first, last = normalise.PASSES
    monkeypatch.setattr(normalise, "PASSES", (*first, broken, last))
    model, data = rows("y = MatMul(x, W)")
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ir.passes.PassError, match=f"The pass {broken.__name__} failed"):
        qtool.quantize(tmp_path / "model.onnx", tmp_path / "out.onnx", data=data)


def test_a_fault_that_folding_brings_to_light_is_the_models(tmp_path):
    body = "s = Abs(sizes) r = Reshape(x, s) y = MatMul(r, W)"
    model, data = rows(body, sizes=[0, 2, 16])
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(qtool.QtoolError, match="ONNX Runtime cannot"):
        qtool.quantize(tmp_path / "model.onnx", tmp_path / "out.onnx", data=data)

"""What a quantized model must pass before it is handed over."""

import onnx

from qtool.api.request import QuantizeRequest
from qtool.data.dataset import Dataset
from qtool.errors import QtoolError, brief
from qtool.graph.load import ModelFile
from qtool.graph.save import open_in_ort
from qtool.notices import warn
from qtool.quantization.plan import Plan
from qtool.resources import Resources
from qtool.runtime import OrtSession
from qtool.signature import Feeds


def check_is_useful(plan: Plan, file: ModelFile) -> None:
    if any(node.treatment != "float" for node in plan.nodes()):
        return
    reasons = "; ".join(dict.fromkeys(node.reason for node in plan.nodes()))
    raise QtoolError(
        f"Nothing in {file.path} can be quantized: {reasons or 'it has no weighted layer'}. "
        "qtool quantizes Conv, Gemm and MatMul with constant weights, and embedding tables."
    )


def verify(
    staged: ModelFile, request: QuantizeRequest, file: ModelFile, data: Dataset | None
) -> None:
    """Never hand over a file that ONNX's checker or stock ONNX Runtime refuses."""
    feeds = None
    if data is not None and request.options.input_type == "float" and not file.generates:
        feeds = next(data.subset([0]).batches(1)).feeds
    for part, original in zip(staged.parts, file.parts, strict=True):
        _verify_part(part, original, feeds, request.eval_options.on("cpu"))


def _verify_part(
    staged: ModelFile, file: ModelFile, feeds: Feeds | None, resources: Resources
) -> None:
    try:
        session = OrtSession(staged.path, what="the quantized model", resources=resources)
        if feeds is not None:
            session.run(feeds)
    except QtoolError as error:
        open_in_ort(file.model, what=str(file.path), resources=resources)
        raise RuntimeError(f"The float model loads, but {error}") from error
    del session
    try:
        onnx.checker.check_model(staged.path)
    except onnx.checker.ValidationError as error:
        try:
            onnx.checker.check_model(file.path)
        except onnx.checker.ValidationError as inherited:
            warn(f"ONNX's checker refuses the float model, and so its copy: {brief(inherited)}")
        else:
            raise RuntimeError(f"The quantized model is not valid ONNX: {error}") from error

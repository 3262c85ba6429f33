"""What `quantize --target qnn` does beside any other target: it fixes the model's shapes."""

from qtool.api.request import QuantizeRequest, open_data
from qtool.api.shapes import check_names, filled_in, parse_shapes, usual_shape, with_sizes
from qtool.calibration.record import Calibration
from qtool.errors import QtoolError
from qtool.graph.load import ModelFile
from qtool.quantization.context import PlanningContext
from qtool.quantization.npu.context import NpuContext
from qtool.signature import TensorSpec


def check_request(request: QuantizeRequest, file: ModelFile, given: Calibration | None) -> None:
    """Refuse what cannot work, before any slow step."""
    flag = f"--target {request.options.target}"
    if given is None and request.data is None:
        raise QtoolError(f"{flag} needs a range for every tensor. Add --data or --calibration.")
    if given is not None and not given.shapes:
        raise QtoolError(
            f"{flag} needs the ranges between layers. A calibration lacks them if it is from qtool "
            "0.1.0, or of a model over 1 GiB. Give --data in place of --calibration."
        )
    if request.options.shape:
        inputs = _given(request, file)
        try:
            for dataset in filter(None, open_data(request, file, given, inputs)):
                next(dataset.subset([0]).batches(1))
        except QtoolError as error:
            raise QtoolError(f"The data does not fit --shape. {error}") from error


def fixed_inputs(
    request: QuantizeRequest, file: ModelFile, calibration: Calibration
) -> tuple[TensorSpec, ...]:
    return filled_in(_given(request, file), calibration.shapes)


def for_npu(context: PlanningContext, inputs: tuple[TensorSpec, ...]) -> NpuContext:
    return NpuContext.of(context, {spec.name: usual_shape(spec) for spec in inputs})


def _given(request: QuantizeRequest, file: ModelFile) -> tuple[TensorSpec, ...]:
    sizes = parse_shapes(request.options.shape)
    check_names(sizes, file.inputs)
    return with_sizes(file.inputs, sizes)

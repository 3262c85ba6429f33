"""What qtool wrote into a quantized file about itself."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from qtool.errors import QtoolError
from qtool.evaluation.results import Section
from qtool.graph.load import ModelFile

T = TypeVar("T")


class InterfaceCodes(Section):
    """real value = (code - zero_point) * scale"""

    dtype: Literal["uint8", "int8"]
    scale: float
    zero_point: int


class Interface(Section):
    """The inputs and outputs that hold 8-bit codes in place of floats."""

    inputs: dict[str, InterfaceCodes] = {}
    outputs: dict[str, InterfaceCodes] = {}


def read_metadata(file: ModelFile, key: str, kind: type[T]) -> T | None:
    text = file.model.metadata_props.get(key)
    try:
        return None if text is None else TypeAdapter(kind).validate_json(text)
    except ValidationError as error:
        raise QtoolError(
            f"The metadata {key!r} of {file.path} is damaged ({error.errors()[0]['msg']}). "
            "Quantize the model again."
        ) from None


def target_of(file: ModelFile) -> str | None:
    """Only a file for the NPU names its target."""
    return read_metadata(file, "qtool.target", str)

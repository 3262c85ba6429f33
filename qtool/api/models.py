"""Opening a model as a generative one where its data and the options allow that."""

from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, is_text
from qtool.errors import QtoolError
from qtool.files import StrPath
from qtool.generation.model import GenerativeModel, open_model
from qtool.graph.load import ModelFile
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.targets import TARGETS


def open_for(
    path: StrPath,
    data: DataSource | None,
    reading: DataOptions,
    options: QuantizeOptions | None = None,
) -> ModelFile:
    """A decoder whose cache comes with the data is an ordinary model."""
    flag = _flag_against_blocks(options or QuantizeOptions())
    gives_text = (data is None or is_text(data)) and not (reading.feeds or reading.loader)
    model = open_model(path, may_generate=gives_text and not (flag and data is None))
    if isinstance(model, GenerativeModel) and (flag := flag or "--feeds" * reading.feeds):
        other = "name one of its files and give" if len(model.parts) > 1 else "give"
        raise QtoolError(
            f"{path} holds a generative model, to which {flag} does not apply. "
            f"Leave it out, or {other} whole calls of it with --feeds."
        )
    return model


def _flag_against_blocks(options: QuantizeOptions) -> str:
    flags = {
        f"--activations {options.activations}": options.activations != "auto",
        f"--target {options.target}": not TARGETS[options.target].block_times,
        "--activation-bits 16": options.activation_bits == "16",
        "--per-tensor": not options.per_channel,
        "--input-type": options.input_type != "float",
        "--output-type": options.output_type != "float",
    }
    return next((flag for flag, is_set in flags.items() if is_set), "")

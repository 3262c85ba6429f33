"""How the commands open data for a model."""

import json
import re
from functools import cache

from qtool.data.dataset import Conventions, Dataset
from qtool.data.masks import RunModel
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, open_dataset
from qtool.evaluation.metadata import read_metadata
from qtool.graph.load import ModelFile
from qtool.graph.save import open_reference
from qtool.resources import Resources
from qtool.runtime import OrtSession


def open_data_for(
    file: ModelFile,
    source: DataSource,
    data_options: DataOptions,
    resources: Resources,
    *,
    with_labels: bool = True,
    known: Conventions | None = None,
) -> Dataset:
    """`known` says how the calibration's data was read, so that this data is read the same way."""
    stated = conventions_in(file) | Conventions(features=_feature_names(file))
    beside = file.path.with_name("preprocessor_config.json")
    return open_dataset(
        source,
        file.inputs,
        data_options,
        outputs=file.outputs,
        with_labels=with_labels,
        known=known | stated if known else stated,
        preprocessor=beside if beside.is_file() else None,
        run_model=_runner(file, resources),
    )


def conventions_in(quantized: ModelFile) -> Conventions:
    return read_metadata(quantized, "qtool.calibration", Conventions) or Conventions()


def _feature_names(file: ModelFile) -> tuple[str, ...]:
    """From the model's metadata: a JSON list, or names with commas between them."""
    text = file.model.metadata_props.get("feature_names", "").strip()
    try:
        names = json.loads(text) if text.startswith("[") else text.split(",")
    except ValueError:  # as Python prints a list
        names = re.findall("'([^']*)'", text)
    return tuple(filter(None, (str(name).strip() for name in names)))


def _runner(file: ModelFile, resources: Resources) -> RunModel:
    """Loads the model only if it is run, and on the CPU, where every machine gets one answer."""

    @cache
    def session() -> OrtSession:
        return open_reference(file, what="the model", resources=resources.on("cpu"))

    return lambda feeds: session().run(feeds)

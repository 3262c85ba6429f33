"""How the commands open data for a model."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from qtool.data.dataset import Conventions, Dataset
from qtool.data.options import DataOptions
from qtool.data.request import Probes
from qtool.data.sources import DataSource, open_dataset
from qtool.data.stated import SideFiles, Stated, Ultralytics
from qtool.errors import QtoolError
from qtool.evaluation.metadata import read_metadata
from qtool.graph.class_labels import class_labels
from qtool.graph.load import ModelFile
from qtool.graph.normalise import normalise
from qtool.graph.operators import operator_of
from qtool.graph.query import is_op
from qtool.graph.save import open_in_ort, open_reference
from qtool.resources import Resources
from qtool.runtime import OrtSession
from qtool.signature import Feeds, TensorSpec


def open_data_for(
    file: ModelFile,
    source: DataSource,
    data_options: DataOptions,
    resources: Resources,
    *,
    with_labels: bool = True,
    split: Literal["train", "val"] = "val",
    known: Conventions | None = None,
    inputs: Sequence[TensorSpec] | None = None,
) -> Dataset:
    """`known` says how the calibration's data was read, so that this data is read the same way.

    `inputs` are the model's with more sizes fixed, for a quantized version that needs those.
    """
    own = conventions_in(file) | Conventions(features=_feature_names(file))
    prober = _Prober(file, resources.on("cpu"))
    may_impute = not file.op_types.isdisjoint({"Imputer", "IsNaN"})
    return open_dataset(
        source,
        inputs or file.inputs,
        data_options,
        outputs=file.outputs,
        with_labels=with_labels,
        split=split,
        known=known | own if known else own,
        stated=stated_by(file),
        probes=Probes()
        if file.generates
        else Probes(prober.run, prober.imputes if may_impute else None),
    )


def stated_by(file: ModelFile) -> Stated:
    return Stated(
        SideFiles.of_model(file.path),
        class_labels(file.model),
        Ultralytics.of(file.model.metadata_props),
        file.generates,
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


class _Prober:
    """Loads the model only if it is run, and on the CPU, where every machine gets one answer."""

    def __init__(self, file: ModelFile, resources: Resources) -> None:
        self._file, self._resources = file, resources

    def run(self, feeds: Feeds) -> dict[str, Any]:
        return self._session.run(feeds)

    def imputes(self, feeds: Feeds) -> bool:
        session = self._exposed
        try:
            seen = session.run(feeds).values()
        except QtoolError:  # the trial's made-up numbers may be no category of an encoder
            return False
        floats = (x for x in seen if isinstance(x, np.ndarray) and x.dtype.kind == "f")
        return not any(np.isnan(x).any() for x in floats)

    @cached_property
    def _session(self) -> OrtSession:
        return open_reference(self._file, what="the model", resources=self._resources)

    @cached_property
    def _exposed(self) -> OrtSession:
        """With each layer's input as an output too, since a later Relu may turn NaN into 0."""
        model = self._file.model.clone() if self._file.is_quantized else normalise(self._file)
        for node in model.graph:
            is_linear = node.op_type.startswith(("Linear", "SVM"))
            is_quantizer = is_op(node, "QuantizeLinear", "DynamicQuantizeLinear")
            reads = (operator_of(node).is_layer or is_linear or is_quantizer) and node.inputs[0]
            if reads and not reads.is_graph_output():
                model.graph.outputs.append(reads)
        return open_in_ort(model, what="the model", resources=self._resources)

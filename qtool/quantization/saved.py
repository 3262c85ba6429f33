"""A plan's choices as a file, to replay on a retrained model. See docs/accuracy-guide.md."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qtool.errors import QtoolError, some_of, suggestion
from qtool.files import write_atomically
from qtool.graph.operators import LAYER_OPS
from qtool.notices import warn
from qtool.options import gather
from qtool.quantization.context import PlanningContext
from qtool.quantization.formats import Treatment
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.plan import Plan, Prices
from qtool.quantization.planner import make_plan
from qtool.quantization.selection import Overrides, left_out

FORMAT = "qtool-plan"
VERSION = 2
_MAX_BYTES = 64 << 20
_Price = Annotated[float, Field(gt=0, lt=1e30)]


class _Layer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    op_type: str
    treatment: Treatment
    reason: str = ""


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: str
    version: int
    options: dict[str, Any] = {}
    prices: tuple[_Price, _Price, _Price] | None = None
    layers: list[_Layer]


@dataclass(frozen=True)
class SavedPlan:
    path: Path
    options: QuantizeOptions
    layers: Mapping[str, _Layer]
    prices: Prices | None
    """Version 1 has none, so its ranges are chosen as the default's are."""

    @property
    def overrides(self) -> Overrides:
        return {x.name: (x.treatment, x.reason or "a saved plan") for x in self.layers.values()}

    def options_under(self, given: Mapping[str, Any]) -> QuantizeOptions:
        """An option given beside the plan wins, even at its default. Exclusions add up."""
        exclude = tuple(dict.fromkeys((*self.options.exclude, *given.get("exclude", ()))))
        return replace(self.options, **{**given, "exclude": exclude})

    def fitted_to(self, context: PlanningContext) -> "SavedPlan":
        """Quick, so that the wrong model is refused before it is calibrated.

        Only Conv, Gemm and their kin must be listed. Other weights that are not stay float, as
        they did when the plan was saved.
        """
        bare = PlanningContext(context.model, None, QuantizeOptions())
        found = {x.name: x.op_type for x in make_plan(bare, with_weights=False).nodes()}
        nodes = context.model.graph.all_nodes()
        written = {str(n.name): n.meta.get("original_op_type", n.op_type) for n in nodes}
        unlisted = [name for name in found if name not in self.layers]
        new = [name for name in unlisted if written[name] in LAYER_OPS]
        gone = [name for name in self.layers if name not in found]
        changed = [
            x.name
            for x in self.layers.values()
            if x.name in found and x.op_type not in (found[x.name], written[x.name])
        ]
        faults = [
            f"{what} {some_of([*map(repr, names)])}"
            for what, names in (
                ("the model lacks", gone),
                ("the plan lacks", new),
                ("they differ in the operator of", changed),
            )
            if names
        ]
        if faults:
            raise QtoolError(
                f"The plan {self.path} does not fit this model: {'; '.join(faults)}."
                f"{suggestion(gone[0], new) if gone else ''} Export the model as before, correct "
                "the plan's layers, or leave --plan out and save a new one."
            )
        reason = "not in the saved plan"
        floats = {
            name: _Layer(name=name, op_type=found[name], treatment="float", reason=reason)
            for name in unlisted
        }
        return replace(self, layers={**self.layers, **floats})

    def check_followed(self, context: PlanningContext, plan: Plan) -> None:
        excluded = {node.name for node in left_out(context)}
        # A calibrated layer leaves int8 only where that would ruin it, which no plan can want.
        calibrated = {
            x.name
            for x in context.layers
            if context.input_of(x) and context.allows(x, context.target.activations)
        }
        for layer in plan.nodes():
            wanted = self.layers[layer.name].treatment
            if layer.treatment == wanted or layer.name in excluded:
                continue
            finding = (
                f"The plan {self.path} makes {layer.name!r} {wanted}, but here it can only be "
                f"{layer.treatment} ({layer.reason})."
            )
            if wanted != "static" or layer.name not in calibrated:
                fix = (
                    "Change it in the plan"
                    if context.calibration
                    else "Add --data or --calibration"
                )
                raise QtoolError(f"{finding} {fix}.")
            warn(finding)


def write_plan(path: Path, options: QuantizeOptions, plan: Plan) -> None:
    """One layer a line, so that plans compare well under version control."""
    head: dict[str, object] = {"format": FORMAT, "version": VERSION, "options": _changed(options)}
    head["prices"] = plan.prices
    layers = (
        {"name": x.name, "op_type": x.op_type, "treatment": x.treatment, "reason": x.reason}
        for x in plan.nodes()
    )
    lines = (
        "{",
        *(f'  "{key}": {json.dumps(value)},' for key, value in head.items()),
        '  "layers": [',
        ",\n".join(f"    {json.dumps(layer)}" for layer in layers),
        "  ]",
        "}\n",
    )
    write_atomically(path, "\n".join(lines))


def read_plan(path: Path) -> SavedPlan:
    document = _document(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise QtoolError(f"{path} is not a plan. Write one with `qtool quantize --save-plan`.")
    if document.get("version") not in (1, VERSION):
        raise QtoolError(
            f"The plan {path} has version {document.get('version')!r}, and this qtool reads "
            f"up to version {VERSION}. Upgrade qtool."
        )
    try:
        file = _File.model_validate(document)
        (options,) = gather(file.options, QuantizeOptions)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise QtoolError(f"The plan {path}, at {place}: {fault['msg']}. Correct it.") from None
    except QtoolError as error:
        raise QtoolError(f"The plan {path}: {error}") from None
    layers: dict[str, _Layer] = {}
    for layer in file.layers:
        if layers.setdefault(layer.name, layer) is not layer:
            raise QtoolError(f"The plan {path} lists {layer.name!r} twice. Remove one.")
    return SavedPlan(path, options, layers, file.prices and Prices(*file.prices))


def _document(path: Path) -> object:
    try:
        return json.loads(path.read_bytes()) if path.stat().st_size <= _MAX_BYTES else None
    except OSError as error:
        raise QtoolError(
            f"Cannot read the plan {path}: {error.strerror}. Check the path."
        ) from None
    except json.JSONDecodeError as error:
        raise QtoolError(f"The plan {path} is not valid JSON: {error}. Correct it.") from None
    except (ValueError, RecursionError):
        return None


def _changed(options: QuantizeOptions) -> dict[str, Any]:
    defaults = asdict(QuantizeOptions())
    return {name: value for name, value in asdict(options).items() if value != defaults[name]}

"""Turning a step into a call on real arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qtool.engine.ops import elementwise
from qtool.engine.steps import Step
from qtool.engine.view import View
from qtool.kernels import Backend, Kernel
from qtool.signature import Array


def bind_step(backend: Backend, step: Step, array_of: Callable[[View], Array]) -> Kernel:
    inputs = {name: array_of(x) if isinstance(x, View) else x for name, x in step.inputs.items()}
    outputs: dict[str, Any] = {name: array_of(view) for name, view in step.outputs.items()}
    if "formula" in step.spec:
        named = {name: inputs.pop(name) for name in ["x"] if name in inputs}
        operands, outs = list(inputs.values()), list(outputs.values())
        bound: Kernel = getattr(backend, step.kernel)(
            operands=operands, outs=outs, **named, **step.spec
        )
        return bound
    spec, out = dict(step.spec), outputs.setdefault("out", None)
    if step.kernel == "numpy":
        return Kernel("numpy", partial(spec["function"], *inputs.values(), out=out))
    if step.kernel == "elementwise":
        op, operands = spec["op"], list(inputs.values())
        if ufunc := elementwise.ufunc_for(op, out.dtype, len(operands)):
            return backend.ufunc(ufunc, operands, out)
        compute = partial(elementwise.evaluate, op, spec["attrs"], *operands)
        return Kernel(f"numpy {op}", lambda: np.copyto(out, compute()))
    bind = spec.pop("layer").bind if step.kernel == "layer" else getattr(backend, step.kernel)
    kernel: Kernel = bind(**inputs, **outputs, **spec)
    return kernel

"""What each kind of runtime needs from a quantized model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    pair_safe: bool = False
    """No two neighbouring weights can saturate a 16-bit sum; see `pairs`."""
    activation_type: str = "uint8"
    symmetric: bool = False
    int32_bias: bool = True
    integer_operators: bool = True
    """The runtime has QLinearConv, MatMulInteger, DynamicQuantizeLinear and their kin."""
    quantizes_results: bool = True
    """A Conv runs in integers only if its result is quantized; its neighbours then can, too."""
    int8_tables: bool = True
    static_ops: tuple[str, ...] = ("Conv", "Gemm", "MatMul")


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", pair_safe=True),
        Target("vnni"),
        Target(
            "tensorrt",
            activation_type="int8",
            symmetric=True,
            int32_bias=False,
            integer_operators=False,
            quantizes_results=False,
            int8_tables=False,
            static_ops=("Conv", "ConvTranspose", "Gemm", "MatMul"),
        ),
    )
}

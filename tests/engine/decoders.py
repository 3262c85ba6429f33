"""Tiny decoders with block-quantized layers, as Optimum and onnxruntime-genai write them."""

import numpy as np

from tests.engine.models import codes, floats, oracle, parse

HEADS, SHARED, WIDTH, VOCABULARY, POSITIONS = 4, 2, 16, 50, 256
HIDDEN, CACHED = HEADS * WIDTH, SHARED * WIDTH
PASTS = [f"past_key_values.{n}.{part}" for n in range(2) for part in ("key", "value")]


class Text:
    """A graph in ONNX's text syntax. A string operand is a tensor, and any other a constant."""

    def __init__(self):
        self.lines, self.constants = [], {}

    def __call__(self, op, *operands, to=None, **attrs):
        names = []
        for x in operands:
            names.append(x if isinstance(x, str) else f"c{len(self.constants)}")
            if not isinstance(x, str):
                self.constants[names[-1]] = x
        to = to or [f"t{len(self.lines)}"]
        settings = ", ".join(f"{key.rstrip('_')} = {value}" for key, value in attrs.items())
        results, given = (", ".join(f'"{n}"' for n in part) for part in (to, names))
        self.lines.append(f"{results} = {op} {f'<{settings}>' * bool(attrs)} ({given})")
        return to[0]

    def layer(self, x, depth, columns, to=None):
        weights = codes(columns, depth // 16, 8, seed=len(self.lines))
        scales = np.full((columns, depth // 16), 0.2 / depth**0.5, np.float32)
        attrs = {"K": depth, "N": columns, "bits": 4, "block_size": 16, "accuracy_level": 4}
        return self("com.microsoft.MatMulNBits", x, weights, scales, to=to, **attrs)

    def gain(self):
        return 1 + floats(HIDDEN, seed=len(self.lines)) / 8

    def gated(self, x):
        gate, up = (self.layer(x, HIDDEN, 96) for _ in range(2))
        return self.layer(self("Mul", self("Mul", gate, self("Sigmoid", gate)), up), 96, HIDDEN)

    def model(self, *inputs, width=WIDTH, opset=18):
        takes = [f"int64[batch, {name}_length] {name}" for name in inputs]
        takes += [f'float[batch, {SHARED}, past, {width}] "{name}"' for name in PASTS]
        gives = "".join(f', float[batch, {SHARED}, total, {width}] "{present(n)}"' for n in PASTS)
        head = f"({', '.join(takes)}) => (float[batch, tokens, {VOCABULARY}] logits{gives})"
        return parse(f"{head} {{ {' '.join(self.lines)} }}", opset, **self.constants)


def present(past):
    return past.replace("past_key_values", "present")


def spelled_out(
    *, window=0, causal=True, tiled=False, learned=False, mixing=None, table=0, derived=False
):
    """`learned` has LayerNorm and a table of positions. `mixing(op, x)` is put between layers.

    With `derived`, the positions and the keys' scale are worked out from shapes.
    """
    op = Text()

    def norm(x):
        if learned:
            return op("LayerNormalization", x, op.gain(), op.gain() - 1)
        mean = op("ReduceMean", op("Pow", op("Cast", x, to_=1), 2.0), [-1])
        return op("Mul", op.gain(), op("Mul", x, op("Div", 1.0, op("Sqrt", op("Add", mean, 1e-5)))))

    def heads(x, count):
        x = op("Reshape", op.layer(x, HIDDEN, count * WIDTH), [0, 0, count, WIDTH])
        return op("Transpose", x, perm=[0, 2, 1, 3])

    def rotated(x):
        low, high = (op("Slice", x, [n], [n + WIDTH // 2], [3]) for n in (0, WIDTH // 2))
        turned = op("Concat", op("Neg", high), low, axis=-1)
        return x if learned else op("Add", op("Mul", x, cos), op("Mul", turned, sin))

    def shared(past, new):
        cache = op("Concat", past, new, axis=-2, to=[present(past)])
        spread = op("Expand", op("Unsqueeze", cache, [1 if tiled else 2]), [1, 2, 2, 1, 1])
        return op("Reshape", spread, [0, HEADS, -1, WIDTH])

    x = op("Gather", floats(VOCABULARY, HIDDEN), "input_ids")
    if learned:
        x = op("Add", x, op("Gather", floats(POSITIONS, HIDDEN), "position_ids"))
    past = op("Gather", op("Shape", PASTS[0]), 2)
    total = op("Add", past, op("Gather", op("Shape", "input_ids"), 1))
    places = op("Unsqueeze", op("Range", past, total, 1), [0]) if derived else "position_ids"
    places = op("Cast", op("Unsqueeze", places, [1]), to_=1)
    angles = op("MatMul", 0.5 ** np.arange(WIDTH // 2).reshape(1, -1, 1), places)
    angles = op("Transpose", angles, perm=[0, 2, 1])
    angles = op("Unsqueeze", op("Concat", angles, angles, axis=-1), [1])
    cos, sin = op("Cos", angles), op("Sin", angles)
    queries, keys = op("Range", past, total, 1), op("Range", 0, total, 1)
    if table:
        keys = op("Gather", np.arange(table), keys)
    age = op("Sub", op("Unsqueeze", queries, [1]), keys)
    seen = op("GreaterOrEqual", age, 0 if causal else -1)
    seen = op("And", seen, op("Less", age, window)) if window else seen
    seen = op("And", seen, op("Unsqueeze", op("Cast", "attention_mask", to_=9), [1, 2]))
    mask = op("Where", seen, 0.0, -1e30)
    if derived:  # as Transformers 4 writes the padding into its causal mask
        mask = op("ScatterND", op("Mul", mask, 0.0), [[0]], mask)
    for keys, values in (PASTS[:2], PASTS[2:]):
        y = norm(x)
        q, k = rotated(heads(y, HEADS)), shared(keys, rotated(heads(y, SHARED)))
        k = op("Transpose", k, perm=[0, 1, 3, 2])
        if derived:
            k = op("Mul", k, op("Div", 8.0, op("Cast", op("Shape", q, start=3), to_=1)))
        scores = op("Mul", op("MatMul", q, k), 0.25)
        weights = op("Softmax", op("Add", scores, mask))
        mix = op("MatMul", weights, shared(values, heads(y, SHARED)))
        mix = op("Reshape", op("Transpose", mix, perm=[0, 2, 1, 3]), [0, 0, -1])
        x = op("Add", x, op.layer(mix, HIDDEN, HIDDEN))
        x = op("Add", x, op.gated(norm(x)))
        x = mixing(op, x) if mixing else x
    op.layer(norm(x), HIDDEN, VOCABULARY, to=["logits"])
    return op.model("input_ids", "attention_mask", "position_ids")


def fused(*, packed=True, interleaved=0, apart=False, **options):
    """With `apart`, the rotary embedding is an operator of its own, and turns half of a head."""
    op = Text()
    pairs = WIDTH // (4 if apart else 2)
    angles = np.arange(POSITIONS)[:, None] * 0.5 ** np.arange(pairs)
    tables = np.cos(angles), np.sin(angles)
    scales = np.abs(floats(VOCABULARY, HIDDEN // 16)) / 4
    table = codes(VOCABULARY, HIDDEN // 2), "input_ids", scales
    x = op("com.microsoft.GatherBlockQuantized", *table, bits=4, block_size=16)
    last = op("Cast", op("Sub", op("ReduceSum", "attention_mask", [1], keepdims=0), 1), to_=6)
    total = op("Cast", op("Gather", op("Shape", "attention_mask"), 1), to_=6)

    def norm(x, added):
        to = [f"norm{len(op.lines)}", "", "", f"sum{len(op.lines)}"]
        op("com.microsoft.SkipSimplifiedLayerNormalization", x, added, op.gain(), to=to)
        return to[3], to[0]

    y = op("SimplifiedLayerNormalization", x, op.gain(), epsilon=0.001)
    for pasts in (PASTS[:2], PASTS[2:]):
        if packed and not apart:
            parts = [op.layer(y, HIDDEN, HIDDEN + 2 * CACHED), "", ""]
        else:
            parts = [op.layer(y, HIDDEN, columns) for columns in (HIDDEN, CACHED, CACHED)]
        for index, count in enumerate((HEADS, SHARED) * apart):
            attrs = {"num_heads": count, "rotary_embedding_dim": 8, "interleaved": interleaved}
            if index:  # ONNX's own operator takes its inputs in another order
                parts[1] = op("RotaryEmbedding", parts[1], *tables, "position_ids", **attrs)
            else:
                given = parts[0], "position_ids", *tables
                parts[0] = op("com.microsoft.RotaryEmbedding", *given, **attrs)
        attrs = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": int(not apart), **options}
        mix = op(
            "com.microsoft.GroupQueryAttention",
            *(*parts, *pasts, last, total, *tables * (not apart)),
            to=[f"mix{len(op.lines)}", *map(present, pasts)],
            rotary_interleaved=interleaved,
            **attrs,
        )
        x, y = norm(x, op.layer(mix, HIDDEN, HIDDEN))
        x, y = norm(x, op.gated(y))
    op.layer(y, HIDDEN, VOCABULARY, to=["logits"])
    return op.model(
        "input_ids", "attention_mask", *["position_ids"] * apart, width="width", opset=23
    )


def call(model, ids, before=None):
    """The inputs that continue the text whose last outputs were `before`."""
    empty = np.zeros((1, SHARED, 0, WIDTH), np.float32)
    feeds = {name: before[present(name)] if before else empty for name in PASTS}
    past = feeds[PASTS[0]].shape[2]
    feeds["input_ids"] = np.array([ids], np.int64)
    feeds["attention_mask"] = np.ones((1, past + len(ids)), np.int64)
    feeds["position_ids"] = np.arange(past, past + len(ids))[None]
    return {value.name: feeds[value.name] for value in model.graph.input}


def expected_logits(model, pieces):
    """ONNX Runtime's, after each piece."""
    outputs, logits = None, []
    for ids in pieces:
        outputs = oracle(model, call(model, ids, outputs))
        logits.append(outputs["logits"][:, -1])
    return logits

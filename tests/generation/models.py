"""Tiny generative models with random weights, laid out as Optimum and onnxruntime-genai do."""

import zlib

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.data.helpers import written
from tests.folders import write_json

MARKERS = ["<s>", "</s>", "<unk>", "<user>", "<assistant>"]
WORDS = [*MARKERS, *(f"w{i}" for i in range(155))]
START, END = 0, 1
HEADS, POSITIONS, LONGEST_ANSWER, MELS, FRAMES = 2, 32, 8, 80, 100
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}> {{ m.content }} {{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
MERGED, FIRST, LATER = (f"decoder_{x}.onnx" for x in ("model_merged", "model", "with_past_model"))
ENCODER = "encoder_model.onnx"

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
CONTRIB = "com.microsoft"


def values_of(name, *shape):
    """The same in every file and branch that asks for this name."""
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


class Graph:
    def __init__(self, width, prefix="", constants=None):
        self.width, self.prefix, self.nodes = width, prefix, []
        self.constants = {} if constants is None else constants
        self.inputs, self.outputs = [], []

    def op(self, op_type, *inputs, name=None, outputs=None, domain="", **attributes):
        name = f"{self.prefix}/{name or len(self.nodes)}/{op_type}"
        names = [
            x if isinstance(x, str) else self.constant(f"{name}_{index}", x)
            for index, x in enumerate(inputs)
        ]
        results = outputs or [f"{name}_output"]
        self.nodes.append(
            helper.make_node(op_type, names, results, name, None, domain, **attributes)
        )
        return results[0]

    def constant(self, name, values):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        self.constants[name] = numpy_helper.from_array(values, name)
        return name

    def takes(self, name, dtype, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def gives(self, name, value, *shape):
        name = self.op("Identity", value, outputs=[self.prefix + name])
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def linear(self, name, x, inputs=None, outputs=None, bias=False):
        inputs, outputs = inputs or self.width, outputs or self.width
        weight = self.constant(f"{name}.weight", values_of(name, inputs, outputs) / inputs**0.5)
        y = self.op("MatMul", x, weight, name=name)
        return self.op("Add", y, values_of(f"{name}.bias", outputs) / 8) if bias else y

    def gain(self, name):
        """With a few loud channels, as trained models have."""
        gain = 1 + values_of(name, self.width) / 8
        gain[[3, 17]] *= 3
        return self.constant(f"{name}.weight", gain)

    def table(self):
        return values_of("table", len(WORDS), self.width) / 4

    def rms_norm(self, name, x):
        power = self.op("ReduceMean", self.op("Pow", x, 2.0), [-1])
        root = self.op("Sqrt", self.op("Add", power, 1e-5))
        return self.op("Mul", self.gain(name), self.op("Div", x, root))

    def layer_norm(self, name, x):
        bias = values_of(f"{name}.bias", self.width) / 8
        return self.op("LayerNormalization", x, self.gain(name), bias, name=name)

    def gated(self, name, x):
        inner = self.width * 3 // 2
        gate, up = (self.linear(f"{name}.{part}", x, outputs=inner) for part in ("gate", "up"))
        hidden = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(f"{name}.down", hidden, inputs=inner)

    def by_head(self, name, x, bias=False):
        split = self.op("Reshape", self.linear(name, x, bias=bias), [0, 0, HEADS, -1])
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def attended(self, name, queries, keys, values, allowed=None):
        scores = self.op("MatMul", queries, self.op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = self.op("Mul", scores, (self.width // HEADS) ** -0.5)
        scores = self.op("Where", allowed, scores, -1e9) if allowed else scores
        mixed = self.op("MatMul", self.op("Softmax", scores), values)
        joined = self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self.linear(f"{name}.out", joined)

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def unmasked(self, mask):
        return self.op("Unsqueeze", self.op("Cast", mask, to=TensorProto.BOOL), [1, 2])

    def cache(self, name, tokens="past"):
        shape = "n", HEADS, tokens, self.width // HEADS
        return self.takes(f"past_key_values.{name}", FLOAT, *shape)

    def present(self, name, value, tokens="total"):
        self.gives(f"present.{name}", value, "n", HEADS, tokens, self.width // HEADS)

    def save(self, path, opset=18):
        graph = helper.make_graph(
            self.nodes, "main", self.inputs, self.outputs, list(self.constants.values())
        )
        opsets = {"": opset} | {node.domain: 1 for node in self.nodes if node.domain}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        return written(path, model.SerializeToString())


def llama(folder, width=64, layers=1):
    """Its tied table is written twice, as PyTorch's exporter does."""
    g = Graph(width)
    names = ("input_ids", "t"), ("attention_mask", "total"), ("position_ids", "t")
    ids, mask, positions = (g.takes(name, INT64, "n", tokens) for name, tokens in names)
    places = g.op("Range", 0, g.size(mask, 1), 1)
    earlier = g.op("LessOrEqual", places, g.op("Unsqueeze", positions, [1, 3]))
    allowed = g.op("And", earlier, g.unmasked(mask))
    half = width // HEADS // 2
    turns = g.op("Unsqueeze", g.op("Cast", positions, to=FLOAT), [1, 3])
    angles = g.op("Mul", turns, np.tile(_speeds(half), 2))

    def rotated(x):
        low, high = (g.op("Slice", x, [start], [start + half], [3]) for start in (0, half))
        across = g.op("Concat", g.op("Neg", high), low, axis=3)
        terms = g.op("Mul", x, g.op("Cos", angles)), g.op("Mul", across, g.op("Sin", angles))
        return g.op("Add", *terms)

    x = g.op("Gather", g.constant("embed.weight", g.table()), ids, name="embed")
    for n in range(layers):
        normed = g.rms_norm(f"{n}.norm1", x)
        q, k, v = (g.by_head(f"{n}.{part}", normed) for part in "qkv")
        k = g.op("Concat", g.cache(f"{n}.key"), rotated(k), axis=2)
        v = g.op("Concat", g.cache(f"{n}.value"), v, axis=2)
        g.present(f"{n}.key", k)
        g.present(f"{n}.value", v)
        x = g.op("Add", x, g.attended(f"{n}", rotated(q), k, v, allowed))
        x = g.op("Add", x, g.gated(f"{n}.mlp", g.rms_norm(f"{n}.norm2", x)))
    head = g.constant("head.weight", g.table().T)
    _logits_first(g, g.op("MatMul", g.rms_norm("norm", x), head, name="head"))
    g.save(folder / "model.onnx")
    config = {"model_type": "llama", "hidden_size": width, "num_attention_heads": HEADS}
    return _with_side_files(folder, "config.json", config | {"max_position_embeddings": POSITIONS})


def genai(folder, width=64):
    """With ONNX Runtime's fused operators, and a head size that only its config gives."""
    g, head = Graph(width), width // HEADS
    ids, mask = g.takes("input_ids", INT64, "n", "t"), g.takes("attention_mask", INT64, "n", "all")
    lengths = g.op("Sub", g.op("ReduceSum", mask, [1], keepdims=0), [1])
    lengths, total = (g.op("Cast", x, to=TensorProto.INT32) for x in (lengths, g.size(mask, 1)))
    tied = g.constant("head.weight", g.table().T)
    x = g.op("Gather", g.op("Transpose", tied, perm=[1, 0]), ids, name="embed")
    normed = g.op("SimplifiedLayerNormalization", x, g.gain("norm1"), axis=-1, epsilon=1e-5)
    past = [g.takes(f"past_key_values.0.{x}", FLOAT, "n", 1, "past", "d") for x in ("key", "value")]
    angles = np.outer(np.arange(POSITIONS), _speeds(head // 2))
    mixed = g.op(
        "GroupQueryAttention",
        *(g.linear("qkv", normed, outputs=width + 2 * head), "", "", *past, lengths, total),
        *(np.cos(angles), np.sin(angles)),
        outputs=["mixed", "present.0.key", "present.0.value"],
        domain=CONTRIB,
        num_heads=HEADS,
        kv_num_heads=1,
        do_rotary=1,
    )
    g.outputs += [
        helper.make_tensor_value_info(f"present.0.{x}", FLOAT, ["n", 1, "all", "d"])
        for x in ("key", "value")
    ]
    skip = {"domain": CONTRIB, "epsilon": 1e-5}
    inputs, outputs = (x, g.linear("out", mixed), g.gain("norm2")), ["normed", "", "", "sum"]
    normed = g.op("SkipSimplifiedLayerNormalization", *inputs, outputs=outputs, **skip)
    x = g.op("SkipSimplifiedLayerNormalization", "sum", g.gated("mlp", normed), g.gain("n"), **skip)
    _logits_first(g, g.op("MatMul", x, tied, name="head"))
    path = g.save(folder / "model.onnx", 21)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": head, "num_key_value_heads": 1}
    config = {"decoder": decoder, "context_length": POSITIONS, "eos_token_id": END}
    return _with_side_files(folder, "genai_config.json", {"model": config})


def seq2seq(folder, decoders=(MERGED,), speech=False, width=64):
    """Like BART, or like Whisper if it takes `speech`."""
    _encoder(Graph(width), speech).save(folder / ENCODER)
    for name in decoders:
        g = Graph(width)
        (_merged(g, speech) if name == MERGED else _decoder(g, name == LATER, speech)).save(
            folder / name
        )
    config = {"is_encoder_decoder": True, "decoder_start_token_id": START, "eos_token_id": END}
    if speech:
        config |= {"model_type": "whisper", "num_mel_bins": MELS}
        features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": MELS}
        features |= {"chunk_length": 1, "n_samples": 16000, "nb_max_frames": FRAMES}
        features |= {"sampling_rate": 16000, "hop_length": 160, "n_fft": 400}
        write_json(folder / "preprocessor_config.json", features)
    config["max_target_positions"] = LONGEST_ANSWER
    return _with_side_files(folder, "config.json", config)


def _encoder(g, speech):
    if speech:
        mels = g.takes("input_features", FLOAT, "n", MELS, FRAMES)
        filters = values_of("conv", g.width, MELS, 4) / 8
        x = g.op("Conv", mels, filters, name="conv", strides=[4])
        x, allowed = g.op("Transpose", x, perm=[0, 2, 1]), None
    else:
        ids, mask = (g.takes(name, INT64, "n", "s") for name in ("input_ids", "attention_mask"))
        x = g.op("Gather", g.constant("shared.weight", g.table()), ids, name="embed")
        allowed = g.unmasked(mask)
    normed = g.layer_norm("encoder.norm1", x)
    heads = (g.by_head(f"encoder.{part}", normed, bias=True) for part in "qkv")
    x = g.op("Add", x, g.attended("encoder", *heads, allowed))
    g.gives("last_hidden_state", g.layer_norm("encoder.norm2", x), "n", "s", g.width)
    return g


def _decoder(g, has_past, speech):
    ids = g.takes("input_ids", INT64, "n", "t")
    allowed = None if speech else g.unmasked(g.takes("encoder_attention_mask", INT64, "n", "s"))
    parts = ("key", "value")
    past = [g.cache(f"0.decoder.{part}") for part in parts if has_past]
    start = g.size(past[0], 2) if has_past else 0
    end = g.op("Add", g.size(ids, 1), start)
    positions = g.op("Range", start, end, 1)
    earlier = g.op("LessOrEqual", g.op("Range", 0, end, 1), g.op("Unsqueeze", positions, [1]))
    x = g.op("Gather", g.constant("shared.weight", g.table()), ids, name="embed")
    places = g.constant("places.weight", values_of("places", LONGEST_ANSWER, g.width))
    x = g.op("Add", x, g.op("Gather", places, positions, name="places"))
    normed = g.layer_norm("norm1", x)
    queries, *own = (g.by_head(f"self.{part}", normed, bias=True) for part in ("query", *parts))
    own = [g.op("Concat", a, b, axis=2) for a, b in zip(past, own, strict=True)] if past else own
    x = g.op("Add", x, g.attended("self", queries, *own, earlier))
    if has_past:
        heard = [g.cache(f"0.encoder.{part}", "s") for part in parts]
    else:
        states = g.takes("encoder_hidden_states", FLOAT, "n", "s", g.width)
        heard = [g.by_head(f"cross.{part}", states) for part in parts]
    queries = g.by_head("cross.query", g.layer_norm("norm2", x))
    x = g.op("Add", x, g.attended("cross", queries, *heard, allowed))
    for part, value in zip(parts, own, strict=True):
        g.present(f"0.decoder.{part}", value)
    for part, value in zip(parts, heard, strict=True):
        if not has_past:
            g.present(f"0.encoder.{part}", value, "s")
        elif g.prefix:  # a branch gives as many outputs as the other, so it has stand-ins
            g.present(f"0.encoder.{part}", np.zeros((0, HEADS, 1, g.width // HEADS)), None)
    head = g.op("Transpose", "shared.weight", perm=[1, 0])
    _logits_first(g, g.op("MatMul", g.layer_norm("norm3", x), head, name="head"))
    return g


def _merged(g, speech):
    """Both branches read the outer graph's weights."""
    branches = {
        name: _decoder(Graph(g.width, name, g.constants), name == "then_branch", speech)
        for name in ("then_branch", "else_branch")
    }
    g.inputs = list({x.name: x for each in branches.values() for x in each.inputs}.values())
    for result in branches["else_branch"].outputs:
        g.outputs.append(
            helper.make_value_info(result.name.removeprefix("else_branch"), result.type)
        )
    bodies = {k: helper.make_graph(x.nodes, k, [], x.outputs) for k, x in branches.items()}
    choice = g.takes("use_cache_branch", TensorProto.BOOL, 1)
    g.op("If", choice, outputs=[x.name for x in g.outputs], **bodies)
    return g


def _speeds(count):
    return 100.0 ** (-np.arange(count) / count)


def _logits_first(g, logits):
    g.gives("logits", logits, "n", "t", len(WORDS))
    g.outputs.insert(0, g.outputs.pop())


def _with_side_files(folder, name, config):
    write_json(folder / name, config)
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    written(folder / "tokenizer.json", tokenizer.to_str())
    markers = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": "</s>"}
    write_json(folder / "tokenizer_config.json", markers | {"model_max_length": POSITIONS})
    written(folder / "chat_template.jinja", TEMPLATE)
    return folder


def sentences(count, length=8, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[len(MARKERS) :], length)) for _ in range(count)]

"""Using a generative model in stock ONNX Runtime, with none of qtool's code."""

import numpy as np
import onnxruntime
from scipy.special import log_softmax, softmax

from tests.generation.models import (
    ENCODER,
    END,
    FIRST,
    HEADS,
    LATER,
    LONGEST_ANSWER,
    MARKERS,
    MERGED,
    POSITIONS,
    START,
    WORDS,
)


def session(path, optimised=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if optimised:
        options.optimized_model_filepath = str(optimised)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def text_of(ids):
    return " ".join(WORDS[token] for token in ids if token >= len(MARKERS))


def windows_of(text):
    ids, step = ids_of(text), POSITIONS - 1
    return [[START, *ids[end - step : end]] for end in range(step, len(ids) + 1, step)]


def call(model, known):
    """A cache that is not `known` is empty."""
    feeds = {}
    for spec in model.get_inputs():
        if spec.name in known:
            feeds[spec.name] = np.asarray(known[spec.name])
        else:
            size = spec.shape[3] if isinstance(spec.shape[3], int) else 64 // HEADS
            feeds[spec.name] = np.zeros((1, spec.shape[1], 0, size), np.float32)
    return dict(zip((x.name for x in model.get_outputs()), model.run(None, feeds), strict=True))


def whole_logits(model, ids):
    """Of a plain decoder, in one call."""
    known = {"input_ids": ids, "attention_mask": [1] * len(ids), "position_ids": range(len(ids))}
    return call(model, {name: [x] for name, x in known.items()})["logits"][0]


def log_chances(folder, text):
    model = session(folder / "model.onnx")
    logits = [whole_logits(model, ids) for ids in windows_of(text)]
    return log_softmax(np.array(logits, np.float64), -1)


def divergence(before, after):
    return float((np.exp(before) * (before - after)).sum(-1).mean())


def own_text(folder, windows, seed):
    """Drawn from the model, so that its perplexity there is far from chance."""
    model, rng, lines = session(folder / "model.onnx"), np.random.default_rng(seed), []
    for _ in range(windows):
        ids = [START]
        while len(ids) < POSITIONS:
            chances = softmax(whole_logits(model, ids)[-1, len(MARKERS) :].astype(np.float64))
            ids.append(len(MARKERS) + rng.choice(len(chances), p=chances))
        lines.append(text_of(ids) + "\n")
    return "".join(lines)


class Answerer:
    """Greedy, through the cache, as Optimum drives an encoder-decoder."""

    def __init__(self, folder, merged=True):
        names = (ENCODER, MERGED, MERGED) if merged else (ENCODER, FIRST, LATER)
        self._encoder, self._first, self._later = (session(folder / name) for name in names)

    def steps(self, text, guide=None):
        """The logits of each step. The next token is the likeliest, or that of `guide`."""
        ids = [[START, *ids_of(text)]]
        mask = np.ones_like(ids)
        (states,) = call(self._encoder, {"input_ids": ids, "attention_mask": mask}).values()
        known, rows = {"encoder_hidden_states": states, "encoder_attention_mask": mask}, []
        token = START
        while len(rows) < (len(guide) if guide else LONGEST_ANSWER - 1) and token != END:
            known |= {"input_ids": [[token]], "use_cache_branch": [bool(rows)]}
            outputs = call(self._later if rows else self._first, known)
            for name, x in outputs.items():
                if ".decoder." in name or not rows:
                    known[name.replace("present", "past_key_values")] = x
            rows.append(outputs["logits"][0, -1])
            token = guide[len(rows) - 1] if guide else int(rows[-1].argmax())
        return np.array(rows)

    def __call__(self, text):
        return text_of(self.steps(text).argmax(1))

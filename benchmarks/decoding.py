"""Race qtool's decoder against other ways to run a language model, in tokens a second.

    python benchmarks/decoding.py decoder:FOLDER session:FOLDER ort:FOLDER genai:FOLDER llama:FILE

`decoder` is qtool.Decoder. `session` and `ort` are qtool.Session and ONNX Runtime, with the cache
passed in and out. `genai` needs onnxruntime-genai, and `llama` needs llama-cpp-python and a .gguf
file. Entrants take turns, and the prompt's length changes in every round. One JSON line gives each
entrant's medians. For `decoder` it also has the share of the measured memory bandwidth.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

import qtool
from qtool.api.bench import reader_of
from qtool.api.bench_decoders import Reader, one_round
from qtool.engine.decoding.interface import Interface
from qtool.engine.decoding.outside import OutsideCache
from qtool.graph.load import load_model
from qtool.kernels.bandwidth import read_bandwidth
from qtool.signature import Array

PROMPTS, SINGLES, CONTEXT = (64, 128, 196, 264, 332), 64, 1024


def with_cache_outside(engine: str, path: Path, threads: int) -> Reader:
    file = load_model(path)
    interface = Interface.of(file.inputs, file.outputs)
    if engine == "session":
        return OutsideCache(qtool.Session(path, threads).run, interface, file.path).last_logits
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(str(file.path), options)

    def run(feeds: dict[str, Array]) -> dict[str, Array]:
        return dict(zip(interface.outputs, session.run(None, feeds), strict=True))

    return OutsideCache(run, interface, file.path).last_logits


def in_genai(path: Path, threads: int) -> Reader:
    import onnxruntime_genai as genai

    config = genai.Config(str(path))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=CONTEXT)
    generator = genai.Generator(model, parameters)

    def read(ids: Array, past: int) -> object:
        if not past:
            generator.rewind_to(0)
        generator.append_tokens(ids.astype(np.int32))
        return generator.get_logits(), model  # the generator does not keep its model alive

    return read


def in_llama_cpp(path: Path, threads: int) -> Reader:
    from llama_cpp import Llama

    cores = {"n_threads": threads, "n_threads_batch": threads}
    llama = Llama(str(path), n_ctx=CONTEXT, flash_attn=True, verbose=False, **cores)

    def read(ids: Array, past: int) -> None:
        if not past:
            llama.reset()
        llama.eval(ids.tolist())

    return read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entrants", nargs="+", metavar="ENGINE:PATH")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    readers: dict[str, Reader] = {}
    read_bytes: dict[str, int | None] = {}
    for entrant in args.entrants:
        engine, _, path = entrant.partition(":")
        if engine == "decoder":
            decoder = qtool.Decoder(path, args.threads)
            readers[entrant] = reader_of(decoder)
            read_bytes[entrant] = decoder.bytes_read(int(np.median(PROMPTS)) + SINGLES // 2)
        elif engine in ("session", "ort"):
            readers[entrant] = with_cache_outside(engine, Path(path), args.threads)
        elif engine in ("genai", "llama"):
            opened = in_genai if engine == "genai" else in_llama_cpp
            readers[entrant] = opened(Path(path), args.threads)
        else:
            parser.error(f"there is no engine called {engine!r}")
        one_round(readers[entrant], 8, 1)
    speeds: dict[str, list[tuple[float, float]]] = {entrant: [] for entrant in readers}
    for prompt in PROMPTS:
        for entrant, read in readers.items():
            time.sleep(0.2)  # the last entrant's workers stop spinning
            speeds[entrant].append(one_round(read, prompt, SINGLES))
    time.sleep(0.2)
    bandwidth = read_bandwidth(args.threads)
    print(json.dumps({"memory_gb_per_s": round(bandwidth / 1e9, 1)}))
    for entrant, rounds in speeds.items():
        prompt, decode = np.median(rounds, axis=0).round(1).tolist()
        line = {"entrant": entrant, "prompt": prompt, "decode": decode}
        if size := read_bytes.get(entrant):
            line["bandwidth_share"] = round(size * decode / bandwidth, 2)
        print(json.dumps(line))


if __name__ == "__main__":
    main()

"""Race qtool's int8 model against ONNX Runtime and OpenVINO, each on its own int8 model.

    python benchmarks/model_speed.py FLOAT.onnx QTOOL.onnx ORT.onnx OPENVINO.xml --data DATA.npz

`qtool bench` times one file in every runtime; this gives each runtime the file that its own
quantizer wrote. Entrants take turns, and one JSON line gives their median milliseconds.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import openvino

import qtool
from qtool.evaluation.latency import take_turns
from qtool.evaluation.runners import Runner


def in_onnxruntime(path: Path, threads: int) -> Runner:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return partial(ort.InferenceSession(str(path), options).run, None)


def in_openvino(path: Path, threads: int) -> Runner:
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return partial(request.infer, share_outputs=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("float", "qtool", "ort", "openvino"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.7, help="for each entrant")
    args = parser.parse_args()
    session = qtool.Session(args.qtool, args.threads)
    data = np.load(args.data)
    feeds = {spec.name: data[spec.name][: args.batch] for spec in session.inputs}
    runners = {
        "ort_float": in_onnxruntime(args.float, args.threads),
        "ort_int8": in_onnxruntime(args.ort, args.threads),
        "openvino_int8": in_openvino(args.openvino, args.threads),
        "qtool_file_in_ort": in_onnxruntime(args.qtool, args.threads),
        "qtool": session.run,
    }
    rounds = take_turns([(run, feeds) for run in runners.values()], args.seconds)
    ms = dict(zip(runners, np.median(rounds, axis=1).round(2).tolist(), strict=True))
    speedup = min(ms["ort_int8"], ms["openvino_int8"]) / ms["qtool"]
    print(json.dumps({**ms, "speedup": round(speedup, 2)}))


if __name__ == "__main__":
    main()

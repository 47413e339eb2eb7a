"""`python in_python.py RUNTIME JOBS RESULTS` runs models as `elsewhere.py` asks.

It imports nothing of the project, so any release of onnxruntime, OpenVINO or NumPy will do.
"""

import base64
import importlib
import json
import sys
from pathlib import Path

import numpy as np


def in_onnxruntime(runtime, path):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def in_openvino(runtime, path):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = runtime.Core().compile_model(path, "CPU", settings)
    used = {name for each in compiled.inputs for name in each.get_names()}
    return lambda feed: compiled({name: feed[name] for name in feed if name in used}).to_tuple()


def decoded(tensor):
    content = bytearray(base64.b64decode(tensor["bytes"]))
    return np.frombuffer(content, tensor["type"]).reshape(tensor["shape"])


def encoded(array):
    content = base64.b64encode(array.tobytes()).decode()
    return {"type": array.dtype.name, "shape": array.shape, "bytes": content}


def outcome(runtime, job):
    load = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}[runtime.__name__]
    try:
        run = load(runtime, job["model"])
        feeds = ({name: decoded(each) for name, each in feed.items()} for feed in job["feeds"])
        return [list(map(encoded, run(feed))) for feed in feeds]
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[1])
    outcomes = [outcome(module, job) for job in json.loads(Path(sys.argv[2]).read_text())]
    Path(sys.argv[3]).write_text(json.dumps({"version": module.__version__, "outcomes": outcomes}))

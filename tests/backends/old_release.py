"""Run stored cases on whichever onnxruntime is importable, and print those that fail.

`python old_release.py CASES.pickle`. It imports nothing of the project, so any release will do.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def check(model, runs, tolerance):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for feed, outputs in runs:
        for expected, actual in zip(outputs, session.run(None, feed), strict=True):
            defined = np.isfinite(expected)
            limit = tolerance * np.abs(expected[defined]).max(initial=1)
            np.testing.assert_allclose(actual[defined], expected[defined], rtol=0, atol=limit)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    print(onnxruntime.__version__)
    for name, *case in pickle.loads(Path(sys.argv[1]).read_bytes()):
        try:
            check(*case)
        except Exception as error:
            print(name, " ".join(str(error).split())[:200], flush=True)

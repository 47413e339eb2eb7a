"""Install another runtime into a folder, and run cases there in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import onnx

from tests.backends.runners.in_python import decoded, encoded

RUNNERS = Path(__file__).with_name("runners")


class Runtime(NamedTuple):
    folder: Path
    command: list
    version: str = ""  # How the version that it reports must start.

    def failures(self, cases):
        """What went wrong, by the name of the case."""
        jobs, results = self.folder / "jobs.json", self.folder / "results.json"
        jobs.write_text(json.dumps([self._job(at, case) for at, case in enumerate(cases)]))
        paths = {"PYTHONPATH": str(self.folder), "NODE_PATH": str(self.folder / "node_modules")}
        subprocess.run([*self.command, jobs, results], env=os.environ | paths, check=True)
        found = json.loads(results.read_text())
        assert found["version"].startswith(self.version)
        pairs = zip(cases, found["outcomes"], strict=True)
        problems = {case.name: _problem(case, outcome) for case, outcome in pairs}
        return {name: " ".join(text.split())[:300] for name, text in problems.items() if text}

    def _job(self, serial, case):
        onnx.save(case.model, path := self.folder / f"{serial}.onnx")
        feeds = [{name: encoded(each) for name, each in feed.items()} for feed in case.feeds]
        return {"model": str(path), "feeds": feeds}


def _problem(case, outcome):
    if isinstance(outcome, str):
        return outcome or "an error"
    try:
        case.check([list(map(decoded, outputs)) for outputs in outcome])
    except AssertionError as error:
        return str(error) or "a difference"
    return ""


def pip_install(folder, *requirements):
    flags = ["--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *requirements], check=True)


def onnxruntime(folder, release):
    pip_install(folder, f"onnxruntime=={release}.*", *["numpy<2"] * (release == "1.18"))
    command = [sys.executable, RUNNERS / "in_python.py", "onnxruntime"]
    return Runtime(folder, command, f"{release}.")


def openvino(folder):
    pip_install(folder, "openvino")
    return Runtime(folder, [sys.executable, RUNNERS / "in_python.py", "openvino"])


def onnxruntime_web(folder):
    flags = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", folder]
    subprocess.run([shutil.which("npm"), "install", *flags, "onnxruntime-web"], check=True)
    return Runtime(folder, ["node", RUNNERS / "in_node.cjs"])

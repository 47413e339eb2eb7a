"""The command, installed outside the checkout."""

import subprocess
import sys
import venv

import pytest

from tests.support import MODELS, ROOT

pytestmark = pytest.mark.network


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_fuses(source, tmp_path):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    run(scripts / "pip", "install", requirement)
    assert "Fused 2 of 2" in run(scripts / "onnx-fuse-sdpa", MODELS / "encoder.onnx", "fused.onnx")

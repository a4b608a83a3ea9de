"""What ``make`` does about torch on Linux, with a folder standing in for the package index."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "book/_site/cpu_torch.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch brings CUDA")


def index(folder, version):
    (folder / "torch").mkdir(parents=True)
    name = f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
        info = f"torch-{version}.dist-info"
        wheel.writestr("torch.py", f"print({version!r})")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    (folder / "torch/index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    return folder.as_uri()


def test_it_takes_the_cpu_build_or_says_what_is_coming(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    (tmp_path / "pins.txt").write_text("sympy==1.14.0\ntorch==1.0\n")
    usual, cpu = index(tmp_path / "usual", "1.0"), index(tmp_path / "cpu", "1.0+cpu")

    def run(*arguments, **given):
        env = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": usual, **given}
        command = [tmp_path / "env/bin/python", *(arguments or (SCRIPT, tmp_path / "pins.txt"))]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    notice = run().stderr
    assert "3 GB of CUDA" in notice and "TORCH_INDEX=" in notice
    assert not run(PIP_INDEX_URL=cpu).stderr
    wrong = run(TORCH_INDEX=usual)
    assert wrong.returncode and "TORCH_INDEX has no CPU build" in wrong.stderr
    assert run(TORCH_INDEX=cpu).returncode == 0
    assert run("-c", "import torch").stdout == "1.0+cpu\n"

"""The pytest plugin, which the wheel ships as the top-level module ``pytest_polgrad``."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from polgrad.conformance import loss_batches

PLUGIN = Path(__file__).parents[2] / "polgrad/conformance/_pytest_plugin.py"


def test_the_plugin_loads_torch_only_for_a_test_that_asks_for_batches(tmp_path):
    shutil.copy(PLUGIN, tmp_path / "pytest_polgrad.py")
    (tmp_path / "test_idle.py").write_text(
        "import sys\ndef test_idle(): assert 'torch' not in sys.modules"
    )
    (tmp_path / "test_busy.py").write_text(
        "def test_each(polgrad_batch, polgrad_batches):\n"
        "    assert polgrad_batch in polgrad_batches and 'advantages' in polgrad_batch.streams"
    )
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for file, count in (("test_idle.py", 1), ("test_busy.py", len(loss_batches()))):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_polgrad", file]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert f"{count} passed" in done.stdout and done.returncode == 0, done.stdout


def test_the_plugin_loads_without_the_types_that_pytest_6_lacks(monkeypatch):
    for name in ("FixtureRequest", "Metafunc"):
        monkeypatch.delattr(pytest, name)
    assert "polgrad_batch" in runpy.run_path(str(PLUGIN))

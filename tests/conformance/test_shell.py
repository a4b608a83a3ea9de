"""The command."""

import shutil
import sys
from pathlib import Path

import pytest

from polgrad import cli

SCRIPT = """
from dataclasses import dataclass

from neighbouring_losses import dapo_retuned


@dataclass
class Trainer:
    steps: "int" = 1
    loss = staticmethod(dapo_retuned)


def other(a, b):
    return a


if __name__ == "__main__":
    raise SystemExit("training started")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("losses.py"), tmp_path / "neighbouring_losses.py")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "exits.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["dapo_retuned", "Trainer.loss"])
def test_the_command_prints_the_report(name, folder, capsys):
    path = list(sys.path)
    assert cli.main(["identify", f"train.py:{name}"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("DAPO, except: upper clip 0.237 (paper 0.28)") and not err
    assert sys.path == path


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("missing.py:loss", "there is no file missing.py"),
        ("train.py:los", "has no los; it defines Trainer, other"),
        ("broken.py:loss", "raised SyntaxError"),
        ("exits.py:loss", "raised SystemExit"),
        ("train.py:other", "def wrapped("),
    ],
)
def test_a_bad_target_gets_a_message(target, said, folder, capsys):
    assert cli.main(["identify", target]) == 1
    out, err = capsys.readouterr()
    assert said in err and "Traceback" not in err and not out


@pytest.mark.parametrize("target", ["train.py", "train.py:", ":loss"])
def test_a_malformed_target_gets_one_line(target, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["identify", target])
    (line,) = capsys.readouterr().err.splitlines()
    assert "loss.py:grpo" in line

"""A released program, and the released command, give today what they gave then."""

import csv
import json
import runpy
from pathlib import Path

import pytest

from polgrad import cli

HERE = Path(__file__).parent


def leaves(x, path=()):
    """Every value in nested lists and dicts, by its path."""
    if not isinstance(x, dict | list):
        return {path: x}
    items = x.items() if isinstance(x, dict) else enumerate(x)
    return {p: v for key, item in items for p, v in leaves(item, (*path, key)).items()}


def assert_same(now, then):
    def roughly(x):  # some results are float32
        return pytest.approx(x, rel=1e-6, abs=1e-12) if isinstance(x, float) else x

    assert leaves(now) == {path: roughly(x) for path, x in leaves(then).items()}


def test_the_program_prints_its_recorded_results(capsys):
    runpy.run_path(str(HERE / "program.py"))
    recorded = json.loads((HERE / "results.json").read_text(encoding="utf-8"))
    assert_same(json.loads(capsys.readouterr().out), recorded)


def test_the_chain_writes_the_released_files(tmp_path):
    def read(folder):
        header, *rows = csv.reader((folder / "ppo-chain.csv").read_text().splitlines())
        report = json.loads((folder / "ppo-chain.json").read_text())
        return [header, [[*map(float, row)] for row in rows], report]

    flags = ["--steps", "120", "--seed", "7", "--gae-lambda", "0.95", "--output", str(tmp_path)]
    assert cli.main(["chain", *flags]) == 0
    assert_same(read(tmp_path), read(HERE))

"""Every call that the released docs show still binds, and to the same defaults."""

import dataclasses
import inspect
import math
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import polgrad

LINES = Path(__file__).with_name("api.txt").read_text(encoding="utf-8").splitlines()
SHOWN = dict(re.fullmatch(r"([^(]+)(.*)", line).groups() for line in LINES)
PRESETS = [name for name in SHOWN if name.startswith("preset ")]
NEW_DEFAULTS = {  # each has its upgrade step in the changelog
    "polgrad.verify.gradcheck": {"atol": 0.0},
    "polgrad.verify.check_gradient_formula": {"atol": 0.0},
}
P = inspect.Parameter


def parse(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None", {"nan": math.nan})).parameters


def breaks(old, new, new_defaults=None):
    """The ways in which a call that fitted the old parameters could go wrong with the new."""
    for place, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if was.kind in (P.VAR_POSITIONAL, P.VAR_KEYWORD):
            if was.kind not in [p.kind for p in new.values()]:
                yield f"*{name} is gone"
        elif now is None:
            yield f"{name} is gone"
        elif now.kind not in (was.kind, P.POSITIONAL_OR_KEYWORD):
            yield f"{name} is passed in another way"
        elif was.kind != P.KEYWORD_ONLY and list(new).index(name) != place:
            yield f"{name} has moved"
        elif was.default is not P.empty:
            # A function stands in the file by its name, and any other object as "...".
            default = getattr(now.default, "__name__", now.default)
            expected = (new_defaults or {}).get(name, was.default)
            if now.default is P.empty or expected not in ("...", default):
                yield f"{name} has another default"
    for name, now in new.items():
        if name not in old and now.default is P.empty and "VAR" not in now.kind.name:
            yield f"{name} is new, and required"


@pytest.fixture
def without_trl(monkeypatch):
    """The trainer's signature can be read with a stand-in for TRL."""
    monkeypatch.setitem(
        sys.modules, "trl", SimpleNamespace(__version__="1.20.0", GRPOTrainer=object)
    )
    yield
    sys.modules.pop("polgrad.integrations.trl", None)
    vars(sys.modules.get("polgrad.integrations", polgrad)).pop("trl", None)


@pytest.mark.parametrize("name", [name for name in SHOWN if name not in PRESETS])
def test_a_name_is_still_there_and_takes_the_same_calls(name, without_trl):
    home, _, last = name.rpartition(".")
    owner = pkgutil.resolve_name(home)
    if dataclasses.is_dataclass(owner) and last in [f.name for f in dataclasses.fields(owner)]:
        return
    thing = getattr(owner, last)
    if SHOWN[name]:
        old = parse(SHOWN[name])
        new = inspect.signature(getattr(thing, "__func__", thing)).parameters
        # A result's private fields show in its signature, and were never for a caller.
        old, new = ({k: p for k, p in x.items() if k[0] != "_"} for x in (old, new))
        assert list(breaks(old, new, NEW_DEFAULTS.get(name))) == []
        if inspect.isclass(thing) and issubclass(thing, tuple):  # programs unpack these
            assert thing._fields == tuple(old)


@pytest.mark.parametrize("line", PRESETS)
def test_a_preset_takes_the_same_constants_with_the_same_defaults(line):
    name, parameters = line.removeprefix("preset "), parse(SHOWN[line]).values()
    required = {p.name: 8 for p in parameters if p.default is P.empty}
    defaults = {p.name: p.default for p in parameters} | required
    assert name in polgrad.ALGORITHMS
    assert polgrad.algorithm(name, **defaults) == polgrad.algorithm(name, **required)


@pytest.mark.parametrize(
    ("signature", "found"),
    [
        ("(a, b=1, *, c=2)", []),
        ("(a, b=1, c=2, *, d=None)", []),
        ("(a, *, b=1, c=2)", ["b is passed in another way"]),
        ("(a, d=0, b=1, *, c=2)", ["b has moved"]),
        ("(a, b=1, *, e=2)", ["c is gone"]),
        ("(a, b, *, c=3)", ["b has another default", "c has another default"]),
        ("(a, b=1, *, c=2, d)", ["d is new, and required"]),
    ],
)
def test_each_kind_of_break_is_noticed(signature, found):
    assert list(breaks(parse("(a, b=1, *, c=2)"), parse(signature))) == found

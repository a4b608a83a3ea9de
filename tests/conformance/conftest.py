import functools
import importlib.util
from pathlib import Path

import pytest

import polgrad

_spec = importlib.util.spec_from_file_location("losses", Path(__file__).with_name("losses.py"))
_losses = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_losses)


def pytest_generate_tests(metafunc):
    for name, cases in (("right", _losses.RIGHT), ("wrong", _losses.WRONG)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, cases.values(), ids=cases)


@pytest.fixture
def losses():
    return _losses


@pytest.fixture
def named():
    """A preset by name."""
    return lambda name: polgrad.algorithm(name, **{"max_length": 3000} if name == "dr_grpo" else {})


@pytest.fixture
def in_float32():
    """A function as it would run in training."""

    def cast(fn):
        @functools.wraps(fn)
        def single(*args, **streams):
            floats = [k for k, x in streams.items() if k != "totals" and x.is_floating_point()]
            streams |= {k: streams[k].float() for k in floats}
            return fn(*(x.float() for x in args), **streams)

        return single

    return cast

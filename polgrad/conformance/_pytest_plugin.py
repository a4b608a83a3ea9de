"""The conformance batches as pytest fixtures.

pytest loads this in every project that has the package installed, so it is shipped as the
top-level module ``pytest_polgrad``, and imports torch only for a test that asks for a batch.
"""

from __future__ import annotations  # pytest 6 lacks the types that are named here

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from polgrad.conformance import Batch


def _batches() -> tuple[Batch, ...]:
    from polgrad.conformance import loss_batches

    return loss_batches()


@pytest.fixture
def polgrad_batches() -> tuple[Batch, ...]:
    """A fresh copy of every batch of ``polgrad.conformance.loss_batches()``."""
    return _batches()


@pytest.fixture
def polgrad_batch(request: pytest.FixtureRequest, polgrad_batches: tuple[Batch, ...]) -> Batch:
    """Each batch in turn: ``loss(polgrad_batch.logprobs, **polgrad_batch.streams)``."""
    return next(batch for batch in polgrad_batches if batch.name == request.param)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "polgrad_batch" in metafunc.fixturenames:
        metafunc.parametrize("polgrad_batch", [batch.name for batch in _batches()], indirect=True)

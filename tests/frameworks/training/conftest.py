import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each ``train()`` collects garbage, and need not walk the imported modules to do so."""
    gc.freeze()
    yield
    gc.unfreeze()

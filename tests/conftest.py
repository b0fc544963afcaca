import jax
import numpy as np
import pytest


@pytest.fixture
def x64():
    """Run a test in float64. Tests run in JAX's default float32 otherwise."""
    with jax.enable_x64():
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run a test once in each precision."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Compiled programs hold memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()

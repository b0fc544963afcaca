import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules that only build on the solvers, which the others test fully optimised."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

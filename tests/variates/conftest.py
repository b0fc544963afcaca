import jax
import pytest


@pytest.fixture
def quick_compilation():
    """For tests of logic, whose time goes on compiling. Tests of rounding need the real thing."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

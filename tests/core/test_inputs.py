import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jmcmc.core.inputs import (
    as_array,
    as_array_tree,
    as_count,
    as_float_array,
    as_key,
    require_callable,
)


def test_old_and_new_keys_are_the_same():
    old, new = jax.random.PRNGKey(7), jax.random.key(7)
    for key in (as_key(new), as_key(old), as_key(np.asarray(old)), jax.jit(as_key)(old)):
        assert key == new


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: 42, TypeError, r"jax.random.key\(42\)"),
        (lambda: np.random.default_rng(0), TypeError, "of type Generator"),
        (lambda: np.zeros(2), TypeError, "must be a PRNG key"),
        (lambda: jax.random.split(jax.random.key(0), 3), ValueError, "jax.vmap"),
        (lambda: jax.random.split(jax.random.PRNGKey(0), 3), ValueError, r"shape \(3,\)"),
    ],
)
def test_what_is_not_one_key(make, error, message):
    with pytest.raises(error, match=message):
        as_key(make())


def test_counts():
    for value in (100, 1e2, np.int8(100), np.float32(100), jnp.asarray(100)):
        assert type(as_count("n", value)) is int and as_count("n", value) == 100
    assert as_count("n", 0, minimum=0) == 0
    with pytest.raises(ValueError, match="n must be at least 1"):
        as_count("n", 0)
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda n: as_count("n", n))(3)


@pytest.mark.parametrize("value", [2.5, np.nan, np.inf, True, None, "3", [3]])
def test_what_is_not_a_count(value):
    with pytest.raises(TypeError, match="n must be a whole number"):
        as_count("n", value)


@pytest.mark.parametrize(
    "value", [[1, 2.0], (1, 2), np.array([1, 2]), pd.Series([1.0, 2.0]), range(1, 3)]
)
def test_arrays_as_users_have_them(value, dtype):
    array = as_float_array("x", value)
    assert isinstance(array, np.ndarray) and array.dtype == dtype
    np.testing.assert_array_equal(array, [1, 2])


def test_dtypes_that_jax_keeps_are_kept(x64):
    for dtype in (np.float32, jnp.bfloat16, np.int8, np.uint32, bool):
        assert as_array("x", np.ones(2, dtype)).dtype == dtype


def test_a_list_of_tracers_is_one_array():
    np.testing.assert_array_equal(jax.jit(lambda x: as_array("x", [x, 2.0]))(1.0), [1, 2])


@pytest.mark.parametrize("value", ["1", None, 1j, [1, None], pd.Series(["a"])])
def test_what_is_not_numbers(value):
    with pytest.raises(TypeError, match="x must hold real numbers"):
        as_array("x", value)


def test_lists_of_numbers_are_leaves_and_other_containers_are_not():
    tree = {"matrix": [[1, 2], [3, 4]], "pair": (1.0, 2.0), "layers": [np.ones(2), np.ones(3)]}
    shapes = jax.tree.map(np.shape, as_array_tree("start", tree))
    assert shapes == {"matrix": (2, 2), "pair": ((), ()), "layers": [(2,), (3,)]}
    with pytest.raises(TypeError, match=r"start\['label'\] must hold"):
        as_array_tree("start", {"label": "a"})


def test_what_is_not_callable():
    with pytest.raises(TypeError, match=r"f must be a function f\(x\), but it is of type float"):
        require_callable("f", 1.0, "f(x)")


def test_large_integers_are_never_wrapped():
    assert as_float_array("upper", 5_000_000_000) == 5e9
    with pytest.raises(ValueError, match="does not fit in int32"):
        as_array("counts", [1, 5_000_000_000])


def test_a_list_of_numbers_is_one_array_under_tracing_too():
    position = {"numbers": [1.0, 2.0], "arrays": [np.zeros(()), np.zeros(2)]}
    traced = jax.jit(lambda tree: as_array_tree("position", tree))(position)
    assert jax.tree.structure(traced) == jax.tree.structure(as_array_tree("position", position))
    np.testing.assert_array_equal(traced["numbers"], [1, 2])


def test_a_list_of_keys_stays_a_list():
    keys = [jax.random.key(0), jax.random.key(1)]
    assert as_array_tree("args", keys) == keys

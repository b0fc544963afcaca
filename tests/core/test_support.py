from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import support
from jmcmc.core.support import match
from jmcmc.core.target import stage_target

INF = np.inf
# Each support, a leaf's shape, and the entries that its density is over.
CASES = {
    "real": (lambda: support.real, (2,), lambda x: x),
    "positive": (lambda: support.positive, (2, 2), lambda x: x),
    "interval": (lambda: support.interval(-1, 3), (), lambda x: x),
    "open intervals": (
        lambda: support.interval([0, 2, -INF, -INF], [1e-3, INF, 5, INF]),
        (2, 4),
        lambda x: x,
    ),
    "simplex": (lambda: support.simplex, (2, 4), lambda x: x[..., :-1]),
    "ordered": (lambda: support.ordered, (2, 3), lambda x: x),
    "correlation": (
        lambda: support.correlation_cholesky,
        (2, 4, 4),
        lambda x: x[..., *np.tril_indices(4, -1)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_round_trip_in_numpy_and_jax(case, dtype):
    make, shape, _ = CASES[case]
    part = make()
    free = np.random.default_rng(0).uniform(-3, 3, (50, *part.free_shape(shape))).astype(dtype)

    def round_trip(free):
        value = part.constrain(free)
        return value, part.unconstrain(value), part.contains(value)

    on_host, compiled = round_trip(free), jax.jit(round_trip)(free)
    tolerance = 1000 * np.finfo(dtype).eps
    for value, back, is_inside in (on_host, compiled):
        assert value.shape == (50, *shape)
        assert value.dtype == back.dtype == dtype
        assert is_inside.all()
        np.testing.assert_allclose(back, free, atol=tolerance)
    assert isinstance(on_host[0], np.ndarray)
    np.testing.assert_allclose(on_host[0], compiled[0], atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_jacobian_and_its_gradient_match_autodiff(case, x64):
    make, shape, entries = CASES[case]
    part = make()
    free_shape = part.free_shape(shape)

    def automatic(flat):
        jacobian = jax.jacfwd(lambda x: entries(part.constrain(x.reshape(free_shape))).ravel())
        return jnp.linalg.slogdet(jacobian(flat))[1]

    def stated(flat):
        return jnp.sum(part.log_jacobian(flat.reshape(free_shape)))

    points = np.random.default_rng(0).uniform(-3, 3, (5, np.prod(free_shape, dtype=int)))
    points[0] = 0  # Where branches meet.
    expected, (found, gradients) = jax.jit(
        jax.vmap(lambda flat: (automatic(flat), jax.value_and_grad(stated)(flat)))
    )(points)
    np.testing.assert_allclose(found, expected, atol=1e-9)
    for point, gradient in zip(points, np.asarray(gradients), strict=True):
        differences = [
            (stated(point + step) - stated(point - step)) / 2e-6
            for step in 1e-6 * np.eye(len(point))
        ]
        np.testing.assert_allclose(gradient, differences, atol=1e-6)


def test_an_interval_keeps_its_precision_near_either_bound():
    free = np.float32([-40, 40])
    value = support.interval([0, -1], [1, 0]).constrain(free)
    np.testing.assert_allclose(value, [np.exp(-40), -np.exp(-40)], rtol=1e-5)


def test_bounds_are_differentiable():
    def value(upper):
        return support.interval(0, upper).constrain(jnp.zeros(()))

    assert jax.jit(jax.grad(value))(3.0) == 0.5


@pytest.mark.parametrize(
    ("part", "value"),
    [
        (support.positive, 0.0),
        (support.positive, np.nan),
        (support.positive, INF),
        (support.interval(0, 1), 1.0),
        (support.interval(0, 1), 2),
        (support.simplex, [0.5, 0.6]),
        (support.simplex, [1.0, 0.0]),
        (support.ordered, [0.0, 1.0, 1.0]),
        (support.correlation_cholesky, [[1, 0.6], [0.6, 1]]),
        (support.correlation_cholesky, [[1, 0], [0.6, -0.8]]),
        (support.correlation_cholesky, [[1, 0], [0.6, 0.7]]),
    ],
)
def test_values_outside(part, value):
    assert not part.contains(np.asarray(value)).all()


def test_an_integer_interval_includes_its_bounds():
    assert support.interval(0, 3).contains(np.arange(4)).all()


@pytest.mark.parametrize("bounds", [(1, 1), (2, 1), (0, np.nan), ([0, 2], 1)])
def test_empty_intervals(bounds):
    with pytest.raises(ValueError, match="lower < upper"):
        support.interval(*bounds)


@pytest.mark.parametrize(
    ("part", "shape"),
    [
        (support.simplex, ()),
        (support.ordered, ()),
        (support.correlation_cholesky, (2, 3)),
        (support.interval([0, 1], 2), ()),
        (support.interval([0, 1], 2), (3,)),
    ],
)
def test_a_leaf_of_the_wrong_shape_is_named(part, shape):
    with pytest.raises(ValueError, match=r"support\['a'\] does not fit"):
        stage_target(lambda x: 0.0, {"a": np.zeros(shape)}, support={"a": part})


class Pair(NamedTuple):
    first: object
    second: object


def test_match_fills_in_what_is_left_out():
    real, positive = support.real, support.positive
    position = {"a": 1.0, "b": Pair(1.0, [1.0, 1.0]), "c": {"d": 1.0}}
    assert match({"b": Pair(None, positive)}, position) == {
        "a": real,
        "b": Pair(real, [positive, positive]),
        "c": {"d": real},
    }


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"sigma": support.positive}, ValueError, r"names \['sigma'\]"),
        ({"a": "positive"}, TypeError, r"support\['a'\] must match"),
        ({"a": (0, 1)}, TypeError, r"support\['a'\] must match"),
        ({"a": support.interval}, TypeError, r"support\['a'\] must match"),
        ([support.positive], TypeError, "support must match"),
    ],
)
def test_supports_that_do_not_match(given, error, message):
    with pytest.raises(error, match=message):
        match(given, {"a": np.zeros(2)})

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc.core.staging import stage

X = np.float32([1, 2, 3])


class Runner:
    """Evaluates staged functions in one jitted function, and counts its traces."""

    def __init__(self, transform=lambda function: function):
        self.num_traces = 0

        @jax.jit
        def run(staged):
            self.num_traces += 1
            return transform(staged)(X)

        self._run = run

    def __call__(self, function, **options):
        return self._run(stage(function, X, **options))


class Plain:
    def __init__(self, data):
        self.data = data

    def method(self, x):
        return x @ self.data


class Module(eqx.Module):
    data: object

    def __call__(self, x):
        return x @ self.data


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: lambda x: x @ data,
        lambda data: partial(jnp.dot, b=data),
        lambda data: Plain(data).method,
        Module,
    ],
    ids=["closure", "partial", "method", "module"],
)
def test_new_data_is_used_without_tracing_again(wrap, convert):
    run = Runner()
    assert [run(wrap(convert(scale * X))) for scale in (1, 2)] == [14, 28]
    assert run.num_traces == 1


@pytest.mark.parametrize("size", [3, 3000])
def test_data_changed_in_place_is_used(size):
    run, data = Runner(), np.zeros(size, np.float32)

    def function(x):
        return jnp.sum(x[0] * data)

    assert run(function) == 0
    data[size // 2] = 5
    assert run(function) == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda x: c * x[0],
        lambda c: lambda x: x[c] - 1,
        lambda c: lambda x: jnp.log2(x[1] ** c),
        lambda c: jax.jit(lambda x: c * x[0]),
        lambda c: jax.jit(lambda x: x @ np.float32([c, 0, 0])),
        lambda c: lambda x: jax.lax.scan(lambda total, _: (total + x[0], None), 0.0, length=c)[0],
        lambda c: lambda x: jax.lax.cond(x[0] > 0, lambda: c * x[0], lambda: x[0]),
        lambda c: lambda x: jax.pure_callback(lambda: np.float32(c), x[0]),
    ],
    ids=["number", "index", "power", "jit", "jit data", "length", "branch", "callback"],
)
def test_functions_that_differ_in_a_detail_are_told_apart(make):
    run = Runner()
    assert [run(make(constant)) for constant in (1, 2)] == [1, 2]


def test_arrays_and_floats_in_args_are_data_and_the_rest_is_static():
    def function(x, weights, scale, count, name):
        return getattr(jnp, name)(scale * weights[:count] * x[:count])

    run = Runner()
    assert run(function, args=(X, 1.0, 2, "sum")) == 5
    assert run(function, args=(2 * X, 1.5, 2, "sum")) == 15
    assert run.num_traces == 1
    assert run(function, args=(X, 1.0, 3, "max")) == 9


def with_jvp(slope):
    function = jax.custom_jvp(lambda x: x.sum())
    function.defjvp(lambda primals, tangents: (primals[0].sum(), slope * tangents[0].sum()))
    return function


def with_vjp(slope):
    function = jax.custom_vjp(lambda x: x.sum())
    function.defvjp(lambda x: (x.sum(), None), lambda _, bar: (jnp.full(3, slope * bar),))
    return function


def with_array_in_rule(slope):
    slopes = np.full(3, slope, np.float32)
    function = jax.custom_jvp(lambda x: x.sum())
    function.defjvp(lambda primals, tangents: (primals[0].sum(), slopes @ tangents[0]))
    return function


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["bare", "jitted"])
@pytest.mark.parametrize("make", [with_jvp, with_vjp, with_array_in_rule])
def test_derivative_rules_are_told_apart(make, wrap):
    run = Runner(jax.grad)
    assert [run(wrap(make(slope)), differentiable=True)[0] for slope in (1.0, 2.0)] == [1, 2]


def test_library_functions_with_derivative_rules_are_traced_once():
    def make(data):
        return lambda x: jnp.sum(
            jax.nn.relu(x * data) + jnp.logaddexp(x, data) + jax.scipy.special.xlogy(data, x)
        )

    run = Runner(jax.grad)
    for data in (X, 2 * X):
        expected = data + 1 / (1 + np.exp(data - X)) + data / X
        np.testing.assert_allclose(run(make(data), differentiable=True), expected, rtol=1e-6)
    assert run.num_traces == 1


def test_closed_over_tracers_of_any_dtype():
    def outer(weight, index):
        return Runner()(lambda x: weight**2 * x[index])

    gradients = jax.jit(jax.vmap(jax.grad(outer)))(X, np.arange(3))
    np.testing.assert_array_equal(gradients, 2 * X * X)


def test_a_closed_over_key_is_data():
    run, keys = Runner(), [jax.random.key(seed) for seed in (0, 1)]
    for key in keys:
        assert run(lambda x, key=key: jax.random.key_data(key)[1]) == jax.random.key_data(key)[1]
    assert run.num_traces == 1


def test_pytrees_go_in_and_out():
    staged = stage(lambda x, y: {"sum": x["a"] + y, "none": None}, {"a": X}, X)
    assert staged.output["sum"].shape == (3,)
    result = staged({"a": X}, 2 * X)
    assert result["none"] is None
    np.testing.assert_array_equal(result["sum"], 3 * X)

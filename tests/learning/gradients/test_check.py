import jax
import jax.numpy as jnp
import pytest

import jmcmc


def check(f, logdensity, theta, **options):
    options = {"kernel": jmcmc.RandomWalk(2.0), "num_warmup": 0, "thin": 16, **options}
    jmcmc.check_gradient(jax.random.key(0), f, logdensity, 0.25, theta, **options)


def normal(x, theta):
    return -(x**2) / 2


def identity(x, theta):
    return x


def up_to(theta):
    return jmcmc.support.interval(0, theta)


@pytest.mark.parametrize(
    ("f", "logdensity", "theta", "support", "culprit"),
    [
        (lambda x, theta: x > theta, normal, 0.0, None, "f"),
        (identity, lambda x, theta: normal(x, theta) + (x > theta) / 200, 1.0, None, "logdensity"),
        (lambda x, theta: x < 0.3, lambda x, theta: 0.0, 2.0, up_to, "f"),
    ],
    ids=["step in f", "small jump in the density", "fixed step under a moving bound"],
)
def test_jumps_are_found(f, logdensity, theta, support, culprit):
    with pytest.raises(jmcmc.NotDifferentiableError, match=f"^{culprit} jumps"):
        check(f, logdensity, theta, support=support)


@pytest.mark.parametrize(
    ("f", "logdensity", "theta", "support"),
    [
        (
            lambda x, theta: (x > 0, jax.nn.relu(x - theta["shift"])),
            lambda x, theta: 3e3 - abs(x - theta["shift"]) / theta["scale"],
            {"shift": 0.5, "scale": 1.0},
            None,
        ),
        (lambda x, theta: jnp.sin(30 * theta * x), lambda x, theta: -x, 2.0, up_to),
    ],
    ids=["kinks and a fixed step", "a declared bound"],
)
def test_continuous_functions_pass(f, logdensity, theta, support):
    assert check(f, logdensity, theta, support=support) is None


def test_integer_parameters_are_refused():
    with pytest.raises(TypeError, match="floats"):
        check(identity, normal, 1)

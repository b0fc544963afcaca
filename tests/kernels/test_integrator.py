import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from jmcmc.adaptation.preconditioner import from_scale
from jmcmc.kernels.hmc import HMC
from jmcmc.kernels.integrator import Leapfrog, isokinetic_kick, log_ratio, newtonian_kick
from jmcmc.kernels.mala import MALA
from jmcmc.kernels.mams import MAMS
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.random_walk import RandomWalk

SCALE = np.array([[0.7, 0, 0], [0.3, 0.5, 0], [0.9, -0.2, 0.6]])
POSITION = np.array([0.3, -0.5, 1.0])
VELOCITY = np.array([1.0, -2.0, 2.0]) / np.sqrt(3)  # Of length √dimension.


def logdensity(x):
    return jnp.sum(3 * x - jnp.exp(x)) - (x[0] * x[1]) ** 2


def trajectories(kick):
    """A function from a start, a step size and a count to the end and the error in energy."""
    landscape = HMC().landscape(logdensity, POSITION)

    @jax.jit
    def follow(position, velocity, step_size, num_steps):
        leapfrog = Leapfrog(landscape, from_scale(SCALE), kick, step_size)
        start = landscape.point(position)
        end = leapfrog.integrate(leapfrog.launch(start, velocity), num_steps)
        return end.point.coordinates, end.velocity, log_ratio(start, end)

    return follow


@pytest.mark.parametrize("kick", [newtonian_kick, isokinetic_kick])
def test_leapfrog_is_reversible_and_of_second_order(kick, x64):
    follow = trajectories(kick)
    position, velocity, error = follow(POSITION, VELOCITY, 0.3, 7)
    back = follow(position, -velocity, 0.3, 7)
    for found, expected in zip(back, (POSITION, -VELOCITY, -error), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-11)
    coarse, fine = (follow(POSITION, VELOCITY, 1 / count, count)[2] for count in (100, 200))
    assert coarse / fine == pytest.approx(4, rel=0.01)


def test_newtonian_leapfrog_keeps_volume(x64):
    follow = trajectories(newtonian_kick)
    flow = jax.jacfwd(lambda both: jnp.concatenate(follow(both[:3], both[3:], 0.3, 7)[:2]))
    assert np.linalg.det(jax.jit(flow)(np.append(POSITION, VELOCITY))) == pytest.approx(1)


def test_isokinetic_kick_solves_its_equation_of_motion(x64):
    force = np.array([2.0, 1.0, -3.0])

    def rates(time, state):
        power = state[:3] @ force
        return np.append((3 * force - power * state[:3]) / 2, power)

    solution = solve_ivp(rates, (0, 0.4), np.append(VELOCITY, 0), rtol=1e-10, atol=1e-12)
    found = np.append(*jax.jit(isokinetic_kick)(VELOCITY, force, 0.4))
    np.testing.assert_allclose(found, solution.y[:, -1], rtol=1e-8)


@pytest.mark.parametrize("strength", [0, 1e-25, 1, 1e4, 1e15])
def test_isokinetic_kick_keeps_its_speed_in_float32(strength):
    velocity, gain = jax.jit(isokinetic_kick)(VELOCITY, strength * np.array([2.0, 1.0, -3.0]), 0.4)
    assert np.linalg.norm(velocity) == pytest.approx(np.sqrt(3), rel=1e-5)
    assert np.isfinite(gain)


@pytest.mark.parametrize(
    ("make_kernel", "expected"),
    [
        (RandomWalk, 1),
        (MALA, 1),
        (lambda: HMC(0.1, 7), 7),
        (lambda: MAMS(0.1, 4), 4),
        (lambda: NUTS(0.01, max_depth=3), 7),
    ],
    ids=["RandomWalk", "MALA", "HMC", "MAMS", "NUTS"],
)
def test_evaluations_are_as_reported_and_from_one_call_site(make_kernel, expected):
    kernel, key, traces, evaluations = make_kernel(), jax.random.key(0), [], []

    def counted(x):
        traces.append(x)
        jax.debug.callback(evaluations.append, x)
        return logdensity(x)

    state = jax.jit(lambda: kernel.init(key, logdensity, POSITION))()
    _, info = jax.block_until_ready(jax.jit(lambda: kernel.step(key, counted, state))())
    jax.effects_barrier()
    assert len(evaluations) == info.num_evaluations == expected
    assert len(traces) == 1

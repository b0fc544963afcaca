import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jmcmc
from jmcmc import objectives, proposals, tune

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def normal(x):
    return -jnp.sum(x**2) / 2


def steps_of(kernel):
    return np.exp(kernel.log_step_size + kernel.preconditioner.log_scale)


class Gaussian(eqx.Module):
    log_scale: jax.Array

    def draw(self, key, x):
        return x + jnp.exp(self.log_scale) * jax.random.normal(key, x.shape)

    def logdensity(self, proposed, *, given):
        return normal((proposed - given) / jnp.exp(self.log_scale)) - self.log_scale


def asymmetric(scale):
    module = Gaussian(jnp.float32(np.log(scale)))
    return jmcmc.Metropolis(proposals.Asymmetric(module.draw, module.logdensity))


def symmetric(scale):
    return jmcmc.Metropolis(proposals.Symmetric(Gaussian(jnp.float32(np.log(scale))).draw))


@pytest.mark.parametrize(
    ("make", "best_step"),
    [
        (lambda step, scale: jmcmc.RandomWalk(step * scale), 2.38 / 20**0.5),
        (lambda step, scale: jmcmc.MALA(step, scale=scale), 1.65 / 20 ** (1 / 6)),
    ],
    ids=["RandomWalk", "MALA"],
)
def test_a_full_covariance_is_learned_at_any_rate_from_any_step(make, best_step):
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20)))
    whitener = np.float32(np.logspace(-1, 1, 20)[:, None] * rotation)
    for rate, step in [(0.003, 100.0), (0.1, 1e-4)]:
        optimizer = optax.inject_hyperparams(optax.adam)(jnp.float32(rate))
        kernel = make(step, np.eye(20))
        tuned, history = tune(
            KEY, kernel, lambda x: normal(whitener @ x), np.zeros(20), optimizer=optimizer
        )
        factor = steps_of(tuned)[:, None] * np.asarray(tuned.preconditioner.mixing.matrix)
        ratios = np.linalg.svdvals(whitener @ factor) / best_step
        # ESS goes as the square of the step in the slowest direction.
        assert ratios.min() ** 2 > 0.75 and ratios.max() < 1.15
        assert np.isfinite(history.loss).all() and history.loss.shape == (2000,)


@pytest.mark.parametrize("make", [jmcmc.RandomWalk, symmetric, asymmetric])
def test_the_gradient_of_the_loss_is_the_exact_one(make):
    """On N(0, 1), steps of size s are accepted at the rate (2 / π) atan(2 / s)."""

    def slope(key, positions):
        def loss(kernel):
            objective = lambda moves: jnp.log(moves.acceptance)  # noqa: E731
            return jmcmc.tuning_loss(key, kernel, normal, positions, objective=objective)[0]

        return sum(jax.tree.leaves(eqx.filter_grad(loss)(make(2.0))))

    positions = np.float32(RNG.normal(size=(32, 3000)))
    slopes = np.asarray(jax.jit(jax.vmap(slope))(jax.random.split(KEY, 32), positions))
    assert abs(slopes.mean() - 2 / np.pi) < 4 * slopes.std() / 32**0.5 < 0.02


def test_jump_distance_nears_its_maximum_under_vmap():
    def best_step(scale):
        kernel, objective = jmcmc.RandomWalk(), objectives.jump_distance
        return tune(KEY, kernel, lambda x: normal(x / scale), 0.0, objective=objective)[0].step_size

    steps = np.asarray(jax.vmap(best_step)(np.float32([1, 100, np.nan])))
    steps = steps / [1, 100, 1]
    distances = 2 / np.pi * steps**2 * (np.arctan(2 / steps) - 2 * steps / (steps**2 + 4))
    np.testing.assert_allclose(distances, [0.7442, 0.7442, np.nan], rtol=0.01)  # At a step of 2.43.


def test_nan_proposals_do_not_spoil_the_gradient():
    _, history = tune(KEY, jmcmc.MALA(50.0), lambda x: jnp.sum(jnp.log(x) - x), np.ones(3))
    assert np.all(history.gradient_norm > 0) and 0.3 < history.acceptance[-200:].mean() < 0.8


@pytest.mark.parametrize("make", [jmcmc.RandomWalk, asymmetric])
def test_walls_alone_oppose_a_longer_step(make):
    tuned, _ = tune(KEY, make(300.0), lambda x: jnp.log(abs(x) < 1), 0.0)
    assert 0.5 < np.exp(jax.tree.leaves(tuned)[0]) < 2.5


@pytest.mark.parametrize("make", [jmcmc.Barker, jmcmc.HMC])
def test_other_kernels_learn_the_scales(make):
    scales = np.float32([0.1, 0.3, 1, 3])
    options = {"num_steps": 4} if make is jmcmc.HMC else {}
    kernel = make(scale=np.ones(4), **options)
    tuned, _ = tune(KEY, kernel, lambda x: normal(x / scales), np.zeros(4), num_steps=600)
    ratios = steps_of(tuned) / scales
    assert 0.3 < ratios.min() < ratios.max() < min(1.2 * ratios.min(), 2)


def test_blocks_are_tuned_apart_and_data_is_left_alone():
    def logdensity(x):
        return normal(x["wide"] / 100) + normal(x["narrow"] * 100) + normal(x["exact"] - 1)

    draw = Partial(lambda mean, key, _: mean + jax.random.normal(key), jnp.ones(()))
    scan = jmcmc.RandomScan([jmcmc.RandomWalk(), jmcmc.MALA()])
    blocks = [("wide", jmcmc.RandomWalk()), ("narrow", scan), ("exact", jmcmc.Conditional(draw))]
    start = {"wide": 0.0, "narrow": np.zeros(5), "exact": 0.0}
    optimizer = optax.adamw(0.02, weight_decay=1e-3)
    tuned, _ = tune(KEY, jmcmc.Gibbs(blocks), logdensity, start, optimizer=optimizer, num_steps=500)
    wide, scan, exact = tuned.kernels
    assert 100 < wide.step_size < 400 and 0.005 < scan.kernels[1].step_size < 0.02
    assert jax.nn.softmax(scan.log_weights)[1] > 0.9
    assert jax.tree.leaves(exact) == [1]


class Categorical(eqx.Module):
    logits: jax.Array

    def draw(self, key):
        return jax.random.categorical(key, self.logits)

    def logdensity(self, proposed):
        return self.logits[proposed]


def test_a_discrete_proposal_learns_the_target_from_its_own_objective():
    target, module = np.float32([0.6, 0.25, 0.1, 0.05]), Categorical(jnp.zeros(4))
    kernel = jmcmc.Metropolis(proposals.Independent(module.draw, module.logdensity))
    options = {"objective": lambda moves: moves.acceptance, "num_steps": 500}
    tuned, _ = tune(KEY, kernel, lambda state: jnp.log(target)[state], 0, **options)
    logits, copy = jax.tree.leaves(tuned)
    np.testing.assert_array_equal(logits, copy)
    np.testing.assert_allclose(jax.nn.softmax(logits), target, atol=0.01)


def test_a_proposal_that_gives_no_gradient_is_refused():
    draw = Partial(lambda p, key, x: x + jax.random.bernoulli(key, p) * 2 - 1, jnp.float32(0.5))
    with pytest.raises(ValueError, match=r"kernel\.proposal\.draw.*Asymmetric"):
        tune(KEY, jmcmc.Metropolis(proposals.Symmetric(draw)), normal, 0, num_steps=5)


def frozen_step_size(parameters):
    labels = jax.tree.map(lambda _: "free", parameters)
    return eqx.tree_at(lambda kernel: kernel.log_step_size, labels, "frozen")


def test_extra_arguments_schedules_and_masks():
    # The loss is negative here, which would turn Polyak's step uphill.
    schedule = optax.scale_by_schedule(optax.linear_schedule(0, 0.3, 20))
    free = optax.chain(optax.polyak_sgd(), schedule, optax.contrib.reduce_on_plateau(patience=99))
    optimizer = optax.partition({"free": free, "frozen": optax.set_to_zero()}, frozen_step_size)
    kernel = jmcmc.RandomWalk(np.ones(2))
    tuned, _ = tune(KEY, kernel, lambda x: normal(x / 99), np.zeros(2), optimizer=optimizer)
    assert tuned.log_step_size == 0 and np.all(abs(np.log(steps_of(tuned) / 150)) < 0.3)


def test_an_optimizer_that_climbs_is_refused():
    with pytest.raises(ValueError, match=r"raised the loss along kernel\.log_step_size"):
        tune(KEY, jmcmc.RandomWalk(), normal, 0.0, optimizer=optax.scale(0.01), num_steps=50)


def test_a_repeated_loss_traces_only_the_target(monkeypatch):
    def loss(step_size, scale):
        kernel, positions = jmcmc.RandomWalk(step_size), np.ones((8, 2), np.float32)
        return jmcmc.tuning_loss(KEY, kernel, lambda x: normal(x / scale), positions)[0]

    first = loss(1.0, np.ones(2))
    monkeypatch.delattr("jmcmc.learning.tuning.loss.assess")
    assert (
        len({float(value) for value in (first, loss(2.0, np.ones(2)), loss(1.0, np.full(2, 3.0)))})
        == 3
    )


def test_tempering_is_left_to_tune():
    with pytest.raises(TypeError, match="replicas"):
        jmcmc.tuning_loss(KEY, jmcmc.ParallelTempering(), normal, np.zeros(8))


def test_a_bad_start_is_named():
    with pytest.raises(ValueError, match="chain 1"):
        tune(KEY, jmcmc.RandomWalk(), normal, [0.0, np.inf], chain_axis=0, num_steps=5)


NOISY = jmcmc.NoisyDensity(lambda key, x: normal(x) + jax.random.normal(key))


@pytest.mark.parametrize(
    ("kernel", "logdensity", "optimizer"),
    [
        (jmcmc.MALA(scale=np.eye(2)), normal, optax.lbfgs()),
        (asymmetric(1.0), normal, optax.MultiSteps(optax.lion(0.01), 2)),
        (jmcmc.MAMS(), normal, None),
        (jmcmc.PseudoMarginal(), NOISY, None),
        (
            jmcmc.Gibbs([jmcmc.Slice(scale=np.eye(2)), jmcmc.EllipticalSlice(), jmcmc.SGLD()]),
            normal,
            None,
        ),
        (jmcmc.Transport(jmcmc.RandomWalk(), jmcmc.CouplingFlow(KEY, 2)), normal, None),
    ],
    ids=["line search", "accumulation", "MAMS", "PseudoMarginal", "Gibbs", "Transport"],
)
def test_a_float32_kernel_keeps_its_structure_on_a_float64_target(
    kernel, logdensity, optimizer, x64
):
    run = lambda: tune(KEY, kernel, logdensity, np.zeros(2), optimizer=optimizer)  # noqa: E731
    tuned, history = eqx.filter_eval_shape(run)
    assert eqx.tree_equal(tuned, eqx.filter_eval_shape(lambda: kernel))
    assert history.positions.dtype == np.float64


UNTIED = proposals.Asymmetric(Gaussian(jnp.zeros(())).draw, Gaussian(jnp.ones(())).logdensity)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (jmcmc.Metropolis(proposals.Step()), {}, "no parameters.*Step"),
        (jmcmc.Metropolis(proposals.Symmetric(lambda key, x: -x)), {}, "not as Python numbers"),
        (jmcmc.SGLD(lambda count: 0.1), {}, "schedule"),
        (jmcmc.EllipticalSlice(0, 1, loglikelihood=normal), {}, "those of the prior"),
        (jmcmc.RandomWalk(), {"optimizer": optax.lookahead(optax.sgd(1), 2, 1)}, "tuning_loss"),
        (jmcmc.Metropolis(UNTIED), {}, "same parameters"),
        (jmcmc.RandomWalk(), {"optimizer": optax.adam}, "optax optimiser"),
        (jmcmc.RandomWalk(), {"objective": lambda moves: moves.weights}, "scalar"),
        (jmcmc.RandomWalk(), {"num_chains": 1}, "two chains"),
    ],
)
def test_bad_input(kernel, options, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        tune(KEY, kernel, normal, 0.0, **options)


def test_the_result_cannot_be_differentiated():
    def step_size(scale):
        return tune(KEY, jmcmc.RandomWalk(), lambda x: normal(x / scale), 0.0)[0].step_size

    with pytest.raises(jmcmc.NotDifferentiableError, match="tuning_loss"):
        jax.eval_shape(jax.grad(step_size), 1.0)


def tuned_flow(scale):
    kernel = jmcmc.Transport(jmcmc.HMC(0.1, 2, scale=np.eye(3)), jmcmc.CouplingFlow(KEY, 3))
    return tune(KEY, kernel, lambda x: normal(x / scale), np.zeros(3))


@jax.grad
def slope(scale):
    options = {"kernel": jmcmc.MALA(), "num_warmup": 0, "control_variates": True}
    return jmcmc.expectation(
        KEY, jnp.sum, lambda x: normal(x / scale), np.zeros(3), **options
    ).value


@pytest.mark.parametrize("function", [tuned_flow, slope])
def test_gpu_programs_stay_on_the_device_at_full_precision(function):
    text = jax.jit(function).trace(1.0).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"dot_general.*", text)
    assert products and all("HIGHEST, HIGHEST" in product for product in products)
    assert "callback" not in text

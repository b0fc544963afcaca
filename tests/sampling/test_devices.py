"""Several devices and processes. JAX fixes its devices when it starts, so these run in children."""

import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jmcmc
from examples import many_posteriors, two_processes
from jmcmc.sampling import checkpoint
from tests.sampling.targets import (
    KEY,
    MEAN,
    STANDARD_ERRORS,
    START,
    assert_mean,
    assert_same,
    normal,
)

NUM_DEVICES, NUM_CHAINS = 2, 16
STARTS = np.zeros((NUM_CHAINS, 2), np.float32)
CHILD_TESTS = {}


@pytest.fixture(scope="module")
def child():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_NUM_CPU_DEVICES", str(NUM_DEVICES))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(int).result()
            patch.undo()
            yield pool


def run_child_test(name):
    warnings.simplefilter("error", jmcmc.SamplingWarning)
    try:
        CHILD_TESTS[name]()
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure


def on_two_devices(test):
    CHILD_TESTS[test.__name__] = test
    return lambda child: child.submit(run_child_test, test.__name__).result()


def run(key=KEY, logdensity=normal, start=STARTS, **options):
    return jmcmc.sample(key, logdensity, start, chain_axis=0, progress=False, **options)


def explicit_mesh():
    return jax.make_mesh((NUM_DEVICES,), ("devices",))


def automatic_mesh():
    return Mesh(jax.devices(), "devices")


def sharded(array, mesh):
    return jax.device_put(array, NamedSharding(mesh, P("devices")))


def assert_right(samples):
    assert samples.ok
    assert_mean(samples.draws, MEAN)
    assert_mean((np.asarray(samples.draws) - MEAN) ** 2, 1)


def assert_divided(array):
    assert [len(shard.data) for shard in array.addressable_shards] == [len(array) // 2] * 2


@on_two_devices
def test_divided_chains_are_tuned_together_and_draw_what_one_device_draws():
    # Only the order of sums differs, and float64 keeps that from deciding an acceptance.
    with jax.enable_x64():
        starts = np.random.default_rng(0).normal(size=STARTS.shape)
        divided, whole = run(start=starts, devices=jax.devices()), run(start=starts)
        assert_divided(divided.draws)
        np.testing.assert_allclose(divided.kernel.log_step_size, whole.kernel.log_step_size, 1e-6)
        np.testing.assert_allclose(divided.draws, whole.draws, atol=1e-5)


@on_two_devices
def test_a_sharded_start_names_the_devices():
    expected = run(devices=jax.devices())
    assert_right(expected)
    for mesh in (explicit_mesh(), automatic_mesh()):
        samples = run(start=sharded(STARTS, mesh))
        assert_divided(samples.draws)
        assert_same(samples.draws, expected.draws)
        with jax.set_mesh(mesh):
            samples = run(start=sharded(STARTS, mesh))
            assert_same(samples.draws - jnp.zeros(2), expected.draws)


@on_two_devices
def test_resume_keeps_the_devices():
    first = run(devices=jax.devices())
    second = jmcmc.resume(normal, first, progress=False)
    assert_divided(second.draws)
    assert_right(second)
    assert_same(jmcmc.resume(normal, first, progress=False).draws, second.draws)


@on_two_devices
def test_a_divided_run_continues_from_its_checkpoint():
    save = checkpoint.Checkpoint.save

    def save_and_crash(self, snapshot):
        save(self, snapshot)
        raise InterruptedError

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "save", save_and_crash)
        crashes = 0
        while True:
            try:
                samples = run(devices=jax.devices(), checkpoint=Path(folder, "run"))
                break
            except InterruptedError:
                crashes += 1
    assert crashes > 3
    assert_divided(samples.draws)
    assert_same(samples.draws, run(devices=jax.devices()).draws)


@on_two_devices
def test_nuts_streams_its_moments():
    samples = run(kernel=jmcmc.NUTS(), devices=jax.devices(), store_draws=False, num_draws=500)
    assert samples.ok
    assert_divided(samples.state.position)
    # On this target, both statistics have an ESS above a quarter of the draws.
    error = STANDARD_ERRORS / np.sqrt(NUM_CHAINS * 500 / 4)
    np.testing.assert_allclose(samples.mean, MEAN, atol=error)
    np.testing.assert_allclose(samples.variance, 1, atol=np.sqrt(2) * error)


@on_two_devices
def test_an_ensemble_finds_partners_on_other_devices():
    starts = np.random.default_rng(0).normal(size=STARTS.shape).astype(np.float32)
    samples = run(start=starts, kernel=jmcmc.Ensemble(), devices=jax.devices())
    assert_divided(samples.draws)
    assert_right(samples)


@on_two_devices
def test_a_compiled_expectation_and_its_gradient_among_explicit_axes():
    def second_moment(mean):
        estimate = jmcmc.expectation(
            KEY, lambda x: x @ x, normal, STARTS, args=(mean,), chain_axis=0, devices=jax.devices()
        )
        return estimate.value + 0 * mean.sum(), estimate

    with jax.set_mesh(explicit_mesh()):
        gradient, estimate = jax.jit(jax.grad(second_moment, has_aux=True))(jnp.asarray(MEAN))
    assert_right(estimate.samples)
    draws = np.asarray(estimate.samples.draws)
    terms = ((draws**2).sum(2, keepdims=True) - float(estimate.value)) * (draws - MEAN)
    assert np.all(abs(gradient - 2 * MEAN) < STANDARD_ERRORS * jmcmc.diagnostics.mcse(terms))


@on_two_devices
def test_data_sets_are_divided_by_shard_map():
    means = np.float32([[1, 2], [np.nan, 0], [-30, 4], [5, 60]])
    fit_all = jax.vmap(lambda key, mean: jmcmc.sample(key, normal, START, args=(mean,)))
    mesh, keys = explicit_mesh(), jax.random.split(KEY, 4)
    specs = {"mesh": mesh, "in_specs": P("devices"), "out_specs": P("devices")}
    arguments = sharded((keys, means), mesh)
    batch = jax.jit(jax.shard_map(fit_all, **specs, check_vma=False))(*arguments)
    assert_divided(batch.draws)
    assert_same(batch.ok, np.array([True, False, True, True]))
    for index in (0, 2, 3):
        assert_mean(np.asarray(batch.draws)[index], means[index])
    with pytest.raises(ValueError, match="check_vma=False"):
        jax.jit(jax.shard_map(fit_all, **specs))(*arguments)


@on_two_devices
def test_data_on_explicit_axes_works_in_args_and_is_explained_in_a_closure():
    def logdensity(x, rows):
        return normal(x) - jax.nn.softplus(rows @ x).sum()

    rows = sharded(np.zeros((4, 2), np.float32), explicit_mesh())
    assert_right(run(logdensity=logdensity, args=(rows,), devices=jax.devices()))
    with pytest.raises(ValueError, match="Pass that array in args"):
        run(logdensity=lambda x: logdensity(x, rows))


@on_two_devices
def test_bad_devices_are_refused():
    with pytest.raises(ValueError, match="3 chains cannot be divided equally among 2"):
        run(start=STARTS[:3], devices=jax.devices())
    for devices in (2, "cpu", []):
        with pytest.raises(TypeError, match=r"such as jax\.devices"):
            run(devices=devices)


def test_two_processes_share_one_run():
    first, second = two_processes.main(NUM_CHAINS)
    assert first["ok"] and first["draws"].shape == (NUM_CHAINS, 200)
    assert_same(first, second)
    assert len(np.unique(first["draws"][:, -1])) == NUM_CHAINS
    assert_mean(first["draws"], 41 / 9)


def continue_across_processes():
    with pytest.raises(ValueError, match="processes differ"):
        run(args=(MEAN + jax.process_index(),), devices=jax.devices())
    sharding = NamedSharding(explicit_mesh(), P("devices"))
    own_starts = STARTS[:8] + MEAN + jax.process_index() / 2
    starts = jax.make_array_from_process_local_data(sharding, own_starts)
    first = run(start=starts, kernel=jmcmc.RandomWalk(1.5), num_warmup=0)
    return np.asarray(jmcmc.resume(normal, first, progress=False).draws)


def test_processes_may_bring_their_own_starts_but_not_their_own_data():
    # Importing this module starts JAX, which must wait until the processes have met.
    program = f"__import__('pkgutil').resolve_name('{__name__}:continue_across_processes')()"
    first, second = two_processes.in_each_process(eval, program)
    assert_same(first, second)
    assert_mean(first, MEAN)


def test_many_posteriors_are_calibrated():
    coverage, ok = many_posteriors.main(400)
    assert not ok[0] and ok.mean() > 0.9
    np.testing.assert_allclose(coverage, 0.9, atol=STANDARD_ERRORS * np.sqrt(0.09 / ok.sum()))

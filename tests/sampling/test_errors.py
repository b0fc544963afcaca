import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from tests.sampling.targets import KEY, START, normal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, normal, START), r"jax.random.key\(0\)"),
        ((normal, KEY, START), "must be a PRNG key"),
        ((jax.random.split(KEY), normal, START), "single PRNG key"),
        ((KEY, START, normal), "order of the arguments"),
        ((KEY, normal, [0, 0]), "Write floats"),
        ((KEY, normal, "zero"), "real numbers"),
        ((KEY, normal, {}), "at least one number"),
        ((KEY, lambda x: -(x**2), START), r"shape \(2,\)"),
        ((KEY, lambda x: np.exp(x).sum(), START), "write them in JAX"),
        ((KEY, lambda x: None, START), "real number"),
        ((KEY, normal, [np.nan, 0.0]), "not finite"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jmcmc.sample(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": jmcmc.NUTS}, "with parentheses"),
        ({"kernel": "nuts"}, "init and step"),
        ({"args": START}, r"args=\(data,\)"),
        ({"args": (np.array([1, 3_000_000_000]),)}, "3000000000, which does not fit in int32"),
        ({"args": (1.0, 2.0)}, r"calls logdensity\(position, \*args\)"),
        ({"support": (0, 1)}, r"interval\(0, 1\)"),
        ({"num_draws": 0}, "num_draws must be at least 1"),
        ({"num_warmup": -1}, "num_warmup must be at least 0"),
        ({"thin": 1.5}, "whole number"),
        ({"chain_axis": 0, "num_chains": 3}, "holds 2 chains"),
        ({"chain_axis": 1}, "one entry for each chain"),
        ({"support": jmcmc.support.positive}, "outside its support"),
        ({"record": "x"}, "record must be a function"),
        ({"devices": 2}, r"jax.devices\(\)"),
        ({"num_draws": 2**31 - 1, "num_chains": 4096}, "GB.*thin.*record.*store_draws"),
        ({"thin": 2**31}, "at most 4,294,967,295 transitions"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jmcmc.sample(KEY, normal, START, **options)


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "-inf"])
def test_a_start_without_density_names_its_chain(bad):
    with pytest.raises(ValueError, match="start of chain 2"):
        jmcmc.sample(KEY, lambda x: jnp.log(x) - x, [1.0, 2.0, bad], chain_axis=0)

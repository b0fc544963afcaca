from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest

from jmcmc.diagnostics import ess, mcse, rhat, summary
from tests.diagnostics.autoregression import autoregression

DRAWS = autoregression((4, 101, 3), 0.5)


def test_columns_are_the_separate_statistics():
    pooled = DRAWS.reshape(-1, 3)
    expected = {
        "mean": pooled.mean(0),
        "sd": pooled.std(0, ddof=1),
        **{f"q{percent}": np.percentile(pooled, percent, axis=0) for percent in (5, 50, 95)},
        "mcse": mcse(DRAWS),
        "ess_bulk": ess(DRAWS),
        "ess_tail": ess(DRAWS, "tail"),
        "rhat": rhat(DRAWS),
    }
    table = summary(DRAWS)
    frame = pd.DataFrame(dict(table), index=table.names)
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected, index=["x[0]", "x[1]", "x[2]"]))
    assert table["sd"] is table.sd
    with pytest.raises(KeyError, match="ess_bulk"):
        table["ess"]


def test_names_follow_the_leaves():
    class Layer(NamedTuple):
        weights: object

    scalar = DRAWS[..., 0]
    table = summary({"net": [Layer(DRAWS[..., None, :2])], "flag": scalar > 0})
    assert table.names == ["flag", "net.0.weights[0, 0]", "net.0.weights[0, 1]"]
    np.testing.assert_allclose(table.mean, [np.mean(scalar > 0), *DRAWS.mean((0, 1))[:2]])
    assert summary((scalar, scalar)).names == ["x.0", "x.1"]


def test_a_constant_has_estimates_but_no_diagnostics():
    _, row = str(summary({"c": np.full((4, 100), 2.5)})).splitlines()
    assert row.split() == ["c", "2.5", "0", "2.5", "2.5", "2.5", "nan", "nan", "nan", "nan"]


def test_printed_digits_resolve_the_spread():
    table = summary(1e6 + DRAWS[..., 0])
    header, row = str(table).splitlines()
    for column, cell in list(zip(header.split(), row.split()[1:], strict=True))[:5]:
        assert float(cell) == pytest.approx(table[column][0], abs=0.01)


def test_a_long_table_is_elided_without_hiding_its_worst_row():
    draws = autoregression((4, 100, 300), 0.0)
    draws[0, :, 123] += 5
    lines = str(summary({"theta": draws})).splitlines()
    assert len(lines) == 23
    assert lines[-1].startswith("280 of 300 rows")
    assert lines[-1].count("theta[123]") == 2


def test_names_stay_text_in_html():
    page = summary({"<b>&": autoregression((4, 20, 30), 0.0)})._repr_html_()
    assert "<b>" not in page
    assert "<th>&lt;b&gt;&amp;[0]</th>" in page


def test_traced_and_batched_summaries_print_their_shapes():
    printed = []
    jax.eval_shape(lambda draws: printed.append(repr(summary(draws))), DRAWS)
    batched = jax.tree.map(lambda column: np.stack([column] * 2), summary(DRAWS))
    assert "f32[3]" in printed[0]
    assert "f64[2,3]" in repr(batched)
    assert batched._repr_html_() is None


def test_a_list_of_chains_is_one_array_and_a_table_is_refused():
    chains = np.random.default_rng(0).normal(size=(4, 100))
    assert ess([pd.Series(chain) for chain in chains]) == ess(chains)
    with pytest.raises(TypeError, match="For one chain"):
        summary(pd.DataFrame(chains.T))

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from examples import overview
from jmcmc import diagnostics, markov, plots
from jmcmc.learning.tuning.tune import History

RNG = np.random.default_rng(0)
NOT_MATHTEXT = r"$\oops{$"
SWITCH = [[0.9, 0.1], [0.3, 0.7]]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def texts(figure):
    return [text.get_text() for text in figure.findobj(plt.Text) if text.get_text()]


@pytest.mark.parametrize("plot", [plots.trace, plots.rank, plots.pairs, plots.autocorrelation])
def test_names_stay_text(plot):
    draws = {NOT_MATHTEXT: RNG.normal(size=(2, 40)), "flag": RNG.random((2, 40)) < 0.5}
    figure = plot(draws)
    figure.savefig(io.BytesIO(), dpi=30)  # This would raise if the name were parsed.
    assert {NOT_MATHTEXT, "flag"} <= set(texts(figure))


def test_names_stay_text_in_html():
    html = diagnostics.summary({"<b>": RNG.normal(size=(2, 40))})._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html


def test_trace_shows_each_chain_of_what_is_named(funnel):
    figure = plots.trace(funnel, "group")
    assert [axes.get_title("left") for axes in figure.axes[::2]] == ["group.x[0]", "group.x[1]"]
    shown = [line.get_ydata() for line in figure.axes[2].lines]
    np.testing.assert_array_equal(shown, np.asarray(funnel.draws["group"]["x"])[..., 1])


def test_a_name_may_be_a_row_or_lack_spaces():
    draws = {"L": RNG.normal(size=(2, 9, 2, 2)), "Lx": RNG.normal(size=(2, 9))}
    for names, expected in [("L[1]", ["L[1, 0]", "L[1, 1]"]), ("L[0,1]", ["L[0, 1]"])]:
        assert [axes.get_title("left") for axes in plots.rank(draws, names).axes] == expected


def test_pairs_marks_every_divergence(funnel):
    figure = plots.pairs(funnel, ["group.x[1]", "log_scale"])
    is_divergent = np.asarray(funnel.info.is_divergent)
    red = figure.axes[1].collections[1].get_offsets()
    np.testing.assert_array_equal(red[:, 1], np.asarray(funnel.draws["log_scale"])[is_divergent])
    assert f"{is_divergent.sum()} of 1,200" in figure.get_suptitle()


def test_of_too_many_scalars_the_worst_are_shown():
    values = RNG.normal(size=(2, 200, 30))
    values[..., 17] = values[..., 17].cumsum(1)
    figure = plots.autocorrelation({"w": values}, limit=1, max_lag=5)
    assert figure.axes[0].get_title("left") == "w[17]" and "1 of 30" in figure.get_suptitle()
    heights = figure.axes[0].patches[0].get_data().values
    np.testing.assert_allclose(heights, diagnostics.autocorrelation(values[..., 17], 5))


def test_ranks_show_a_stray_chain_but_not_ties():
    def counts(values):
        bars = [patch.get_data() for patch in plots.rank(values).axes[0].patches]
        heights = np.array([bar.values - bar.baseline for bar in bars])
        return heights / heights.mean() * values.shape[1] / heights.shape[1]

    assert abs(counts(np.zeros((2, 2000), int)) - 100).max() < 5 * 50**0.5
    assert not counts(RNG.random((2, 200)) + np.array([[0], [1]]))[0, 10:].any()


def test_tuning_shows_the_history():
    history = History(*RNG.random((3, 100)), positions=None)
    shown = [axes.lines[0].get_ydata() for axes in plots.tuning(history).axes]
    np.testing.assert_array_equal(shown, history[:3])


def test_chain_graph_labels_states_transitions_and_classes():
    P = pd.DataFrame([[1, 0, 0], [0.25, 0, 0.75], [0, 0, 1]], columns=[NOT_MATHTEXT, "b", "c"])
    figure = plots.chain_graph(P)
    figure.savefig(io.BytesIO(), dpi=30)
    labels = [text.get_text() for text in figure.axes[0].texts]
    assert labels == ["1", "0.25", "0.75", "1", NOT_MATHTEXT, "b", "c"]
    assert len({patch.get_edgecolor() for patch in figure.axes[0].patches[4:]}) == 3
    assert "transient" in figure.get_suptitle()
    rates = plots.chain_graph(markov.Rates(sparse.csr_array([[-2, 2], [30, -30]])))
    assert [text.get_text() for text in rates.axes[0].texts] == ["2", "30", "0", "1"]


@pytest.mark.parametrize(
    ("P", "initial", "distance"),
    [
        (SWITCH, None, lambda time: 0.75 * 0.6**time),
        (sparse.csr_array(SWITCH), 0, lambda time: 0.25 * 0.6**time),
        (markov.Rates([[-1, 1], [3, -3]]), None, lambda time: 0.75 * np.exp(-4 * time)),
    ],
    ids=["dense", "sparse", "rates"],
)
def test_convergence_runs_until_the_chain_has_mixed(P, initial, distance):
    times, worst = plots.convergence(P, initial).axes[0].lines[-2].get_data()
    np.testing.assert_allclose(worst, distance(times), atol=1e-5)
    assert 1e-4 < worst[-1] < 1e-3


def test_convergence_says_that_a_periodic_chain_never_mixes():
    assert "period 2" in plots.convergence([[0, 1], [1, 0]]).get_suptitle()


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plots.trace({"a": np.ones((2, 5))}, "b"), ValueError, r"only {'a': \(\)}"),
        (lambda: plots.trace(np.ones(5)), ValueError, "chains, draws"),
        (lambda: plots.rank(np.full((2, 5), np.nan)), ValueError, "x has NaN"),
        (lambda: plots.pairs(np.ones((2, 5)), figure=plt.gca()), TypeError, "subfigures"),
        (lambda: plots.tuning((None, None)), TypeError, "kernel, history"),
        (lambda: plots.chain_graph(np.eye(65)), ValueError, "at most 64"),
        (lambda: plots.chain_graph(SWITCH, ["a"]), ValueError, "1 entries"),
        (lambda: plots.convergence(SWITCH, max_time=0), ValueError, "positive"),
    ],
)
def test_bad_input(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


def test_the_overview_example(tmp_path):
    draws, stationary = overview.main(tmp_path / "overview.png", num_steps=50)
    assert abs(draws["y"].mean() - 0.5) < 5 * diagnostics.mcse(draws["y"])
    np.testing.assert_allclose(stationary, [7 / 15, 1 / 3, 1 / 5], rtol=1e-5)
    assert 0 < (tmp_path / "overview.png").stat().st_size < 100_000

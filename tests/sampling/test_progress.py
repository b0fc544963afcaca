import signal

import pytest

import jmcmc
from tests.sampling.targets import KEY, START, normal


def test_a_quick_run_shows_no_bar_unless_asked(capfd):
    jmcmc.sample(KEY, normal, START, progress=False)
    jmcmc.sample(KEY, normal, START)
    assert capfd.readouterr().err == ""
    jmcmc.sample(KEY, normal, START, progress=True)
    assert "sampling: 100%" in capfd.readouterr().err


def test_a_long_run_shows_a_bar_and_hears_ctrl_c(capfd):
    jmcmc.sample(KEY, normal, START)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(4)
    try:
        with pytest.raises(KeyboardInterrupt):
            jmcmc.sample(KEY, normal, START, thin=20_000)  # Minutes of work.
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    shown = capfd.readouterr().err
    assert "sampling" in shown
    assert "100%" not in shown

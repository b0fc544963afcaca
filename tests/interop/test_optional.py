import sys

import numpy as np
import pytest

import jmcmc


@pytest.mark.parametrize(
    ("function", "argument", "package", "extra"),
    [
        (jmcmc.from_numpyro, print, "numpyro", "numpyro"),
        (jmcmc.from_blackjax, print, "blackjax", "blackjax"),
        (jmcmc.to_arviz, np.ones((2, 5)), "arviz", "arviz"),
        (jmcmc.plots.trace, np.ones((2, 5)), "matplotlib", "plots"),
    ],
)
def test_a_missing_package_gives_the_install_line(function, argument, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install {package}.*pip install \"\.\[{extra}\]"):
        function(argument)

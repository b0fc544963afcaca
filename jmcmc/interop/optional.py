"""Importing a package that jmcmc does not depend on, or saying how to install it."""

import importlib
import importlib.util
from typing import Any

_EXTRAS = {"arviz": "arviz", "blackjax": "blackjax", "matplotlib": "plots", "numpyro": "numpyro"}


def require(module: str) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"This needs {package}: run `pip install {package}`. Or, since jmcmc is not on PyPI, "
            f'run `pip install ".[{_EXTRAS[package]}]"` in a checkout of it.',
            name=package,
        )
    return importlib.import_module(module)

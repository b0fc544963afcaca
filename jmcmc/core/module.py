"""The base class of the library's inner pytrees."""

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module whose bound methods are plain ones.

    Equinox makes each bound method a pytree, which takes longer than the small NumPy computations
    that warm-up calls these methods for.
    """

    __getattribute__ = object.__getattribute__

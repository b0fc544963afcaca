"""Reading from a traced function which of its results could have a jump or a kink that moves.

That takes a switch, such as a comparison, whose input depends on both the parameters and the
position. Most models have none, and their derivatives then need no search.
"""

import enum
import functools
import operator
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jmcmc.core.arrays import is_floating

_STEPS = {"sign", "floor", "ceil", "round", "rem", "atan2"}
_KINKS = {"abs", "sqrt", "clamp", "sort", "pure_callback"} | {
    prefix + extreme
    for prefix in ("", "cum", "reduce_", "reduce_window_")
    for extreme in ("max", "min")
}
_FINITENESS_TESTS = {"ne", "is_finite"}
_RULE_HOLDERS = {"custom_jvp_call", "custom_vjp_call"}
_CALLS = {"jit", "remat2", *_RULE_HOLDERS}


class Depends(enum.Flag):
    """What a value is computed from."""

    NOTHING = 0
    PARAMETERS = enum.auto()
    POSITION = enum.auto()
    SWITCH = enum.auto()


def dependencies(jaxpr: Any, inputs: list[Depends], with_kinks: bool) -> list[Depends]:
    """Those of each output, given those of the inputs. Loops and branches mix all of theirs."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(var: Any) -> Depends:
        return Depends.NOTHING if isinstance(var, core.Literal) else known.get(var, Depends.NOTHING)

    for equation in jaxpr.eqns:
        outputs = _through(equation, [*map(of, equation.invars)], with_kinks)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [*map(of, jaxpr.outvars)]


def _through(equation: Any, inputs: list[Depends], with_kinks: bool) -> list[Depends]:
    name, mixed = equation.primitive.name, _union(inputs)
    bodies = [*core.jaxprs_in_params(equation.params)]
    if name == "stop_gradient":
        mixed &= Depends.POSITION
    elif name in _RULE_HOLDERS and not with_kinks:
        pass  # Its author has said what the first derivative is.
    elif name in _CALLS:
        return dependencies(bodies[0], inputs, with_kinks)
    elif bodies:
        for body in bodies:
            mixed |= _union(dependencies(body, [mixed] * len(body.invars), with_kinks))
    elif Depends.PARAMETERS | Depends.POSITION in mixed and _is_switch(equation, with_kinks):
        mixed |= Depends.SWITCH
    return [mixed] * len(equation.outvars)


def _is_switch(equation: Any, with_kinks: bool) -> bool:
    name = equation.primitive.name
    reads_floats = any(is_floating(var.aval) for var in equation.invars)
    decides = reads_floats and not all(is_floating(var.aval) for var in equation.outvars)
    is_jump = name in _STEPS or (decides and name not in _FINITENESS_TESTS)
    return is_jump or (with_kinks and name in _KINKS)


def _union(parts: list[Depends]) -> Depends:
    return functools.reduce(operator.or_, parts, Depends.NOTHING)


def primitives_in(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
    for inner in core.subjaxprs(jaxpr):
        yield from primitives_in(inner)

"""How a run reports that its results should not be trusted."""

import warnings


class SamplingWarning(UserWarning):
    """A run failed its checks. The message says which, and what to do."""


def warn(problems: list[str], stacklevel: int) -> None:
    """Emit one warning for all of ``problems``. ``stacklevel`` counts from the caller."""
    lines = ["These results should not be trusted:", *problems]
    warnings.warn("\n- ".join(lines), SamplingWarning, stacklevel=stacklevel + 1)

"""Keeping an eager run responsive: short calls to compiled code, and a bar when it takes long."""

import time
from collections.abc import Iterator
from typing import Any, Self

_SECONDS_PER_CALL = 0.25
_SECONDS_BEFORE_BAR = 2.0
_MAX_GROWTH = 256


class Pacer:
    """Splits phases into calls of a fraction of a second, between which Ctrl-C is heard."""

    def __init__(self, progress: bool | None) -> None:
        self._progress = progress
        self._transitions_per_call = 16
        self._seconds: float | None = None
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def spans(self, name: str, begin: int, length: int) -> Iterator[tuple[int, int]]:
        """Successive (begin, end) up to ``length``. The caller must wait for each one's result."""
        while begin < length:
            end = min(begin + self._transitions_per_call, length)
            started = time.perf_counter()
            yield begin, end
            self._learn_pace(end - begin, time.perf_counter() - started)
            self._show(name, begin, end, length)
            begin = end

    def _learn_pace(self, transitions: int, seconds: float) -> None:
        if self._seconds is None:
            self._seconds = 0.0  # The first call may have spent its time compiling.
            return
        self._seconds += seconds
        growth = min(_SECONDS_PER_CALL / seconds, _MAX_GROWTH)
        self._transitions_per_call = max(1, int(transitions * growth))

    def _show(self, name: str, begin: int, end: int, length: int) -> None:
        is_slow = (self._seconds or 0) > _SECONDS_BEFORE_BAR
        if not (is_slow if self._progress is None else self._progress):
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=name, total=length, initial=begin, unit=" transitions")
        elif begin == 0:
            self._bar.set_description_str(name, refresh=False)
            self._bar.initial = 0
            self._bar.reset(total=length)
        self._bar.update(end - begin)

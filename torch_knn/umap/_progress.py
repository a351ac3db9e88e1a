"""The progress bars of a verbose fit, one for each stage."""

from typing import Any

from tqdm.auto import tqdm


class ProgressBars:
    def __init__(self, options: dict[str, Any] | None) -> None:
        self._options = options or {}
        self._stage = ""
        self._bar: tqdm[Any] | None = None
        self._done = 0

    def show(self, stage: str, done: int, total: int) -> None:
        if self._bar is None or stage != self._stage or done < self._done:
            self.close()
            self._bar = tqdm(**{"desc": stage, **self._options, "total": total})
            self._stage, self._done = stage, 0
        self._bar.update(done - self._done)
        self._done = done

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

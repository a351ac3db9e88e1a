from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

def force_path(path: str, /) -> str: ...
def last_search() -> tuple[str, int, float]: ...
def call_observed(
    observer: Callable[[str, int, int], object], work: Callable[[], _Result], /
) -> _Result: ...

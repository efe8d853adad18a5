"""Independent branches of a CUDA graph, whose kernels run at the same time."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

Main = TypeVar("Main")
Side = TypeVar("Side")


def in_parallel(main: Callable[[], Main], side: Callable[[], Side]) -> tuple[Main, Side]:
    """Both results. Outside a graph `main` follows `side`, as a second stream would only add to the launches.

    Neither may write what the other uses, and only `main` may hold collectives. They may not both have FP8
    matmuls with one output type, since launches of one kernel of `hopper/few_tokens.py` share its counters.
    """
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        side_result = side()
        return main(), side_result
    current = torch.cuda.current_stream()
    other = _side_stream(current.device)
    other.wait_stream(current)
    with torch.cuda.stream(other):
        side_result = side()
    main_result = main()
    current.wait_stream(other)
    return main_result, side_result


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

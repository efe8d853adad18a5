"""The requests of a benchmark. Prompts are random token ids, made only when they are sent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentserve.errors import ConfigError


@dataclass(frozen=True)
class Shape:
    """One request. Prompts whose `blocks` start with the same ids start with the same tokens."""

    index: int
    input_len: int
    output_len: int
    arrival: float | None = None  # seconds from the start; None: as soon as there is a free place
    blocks: tuple[int, ...] = ()
    block_len: int = 0

    def prompt(self, vocab_size: int, seed: int) -> list[int]:
        def tokens(shared: bool, key: int, count: int) -> np.ndarray:
            return np.random.default_rng([seed, shared, key]).integers(vocab_size, size=count)

        shared = [tokens(True, block, self.block_len) for block in self.blocks]
        own = tokens(False, self.index, max(0, self.input_len - self.block_len * len(shared)))
        return np.concatenate([*shared, own])[: self.input_len].tolist()

    def request(self, vocab_size: int, seed: int) -> dict[str, Any]:
        """Keywords for `Client.stream`."""
        prompt = self.prompt(vocab_size, seed)
        return {
            "token_ids": prompt,
            "max_tokens": self.output_len,
            "ignore_eos": True,
            "seed": seed + self.index,
        }


def fixed(count: int, input_len: int, output_len: int, shared_prefix: int = 0) -> list[Shape]:
    return [Shape(index, input_len, output_len, None, (0,), shared_prefix) for index in range(count)]


def at_rate(shapes: Sequence[Shape], per_second: float, seed: int) -> list[Shape]:
    """Poisson arrivals."""
    times = np.random.default_rng(seed).exponential(1 / per_second, len(shapes)).cumsum()
    return [replace(shape, arrival=float(at - times[0])) for shape, at in zip(shapes, times, strict=True)]


def scaled(shapes: Sequence[Shape], speed: float, length: float) -> list[Shape]:
    """A trace made faster or slower, and longer or shorter. Shared prefixes keep their proportion."""

    def stretch(tokens: int) -> int:
        return max(1, round(tokens * length))

    return [
        replace(
            shape,
            arrival=shape.arrival / speed if speed and shape.arrival is not None else None,
            input_len=stretch(shape.input_len),
            output_len=stretch(shape.output_len),
            block_len=stretch(shape.block_len),
        )
        for shape in shapes
    ]


def within(shapes: Sequence[Shape], max_model_len: int) -> list[Shape]:
    if fitting := [shape for shape in shapes if shape.input_len + shape.output_len <= max_model_len]:
        return fitting
    raise ConfigError(
        f"No request fits the model's {max_model_len} tokens. Shorten them, or scale a trace's lengths down."
    )

"""The configs of real models."""

from pathlib import Path

SHAPES = Path(__file__).parents[1] / "benchmarks" / "shapes"

"""A check is a module-level function `check(target, device, *args)` that compares a kernel with its twin."""

from functools import partial

import pytest
import torch

from latentserve.kernels.target import find_target
from tests.kernels import harness

GPU_VARIANTS = ("portable", "sm_80", "sm_86")
"""The GPU's own settings, integer FP8, and small tiles."""


@pytest.fixture(scope="session")
def interpret():
    """`interpret(check, *args)` runs a check in Triton's interpreter. Use float16 or float32."""
    with harness.interpreter_process() as process:
        yield lambda check, *args: process.submit(check, harness.INTERPRETED, "cpu", *args).result()


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in GPU_VARIANTS])
def on_gpu(request):
    """`on_gpu(check, *args)` runs a check on the GPU. The test repeats for each variant."""
    return partial(_on_gpu, request.param)


@pytest.fixture(params=["interpreter", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_VARIANTS)])
def everywhere(request):
    """`everywhere(check, *args)` repeats the test as `interpret` and as `on_gpu`."""
    if request.param == "interpreter":
        return request.getfixturevalue("interpret")
    return partial(_on_gpu, request.param)


@pytest.fixture(params=harness.ARCHS, ids="sm_{}".format)
def compile_target(request):
    """A target whose launches are compiled and held to its shared memory. The test repeats for each GPU."""
    with harness.compiling(request.param) as target:
        yield target


def _on_gpu(variant, check, *args):
    return check(find_target(torch.device("cuda"), variant), "cuda", *args)

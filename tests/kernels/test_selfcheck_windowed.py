"""The start-up check covers DeepSeek-V4's kernels."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from latentserve.errors import ConfigError
from latentserve.kernels import reference
from latentserve.kernels.compressor import Pooling
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.selfcheck import KernelCalls, checked_target
from latentserve.kernels.selfcheck_windowed import WindowedCalls
from tests.kernels.attention_cases import BF16, E4M3
from tests.kernels.harness import INTERPRETED
from tests.kernels.test_selfcheck import modules  # noqa: F401
from tests.kernels.windowed_cases import FP8_ROWS, TINY_FP8_ROWS

TINY_POOLINGS = Pooling(4, 128, True), Pooling(128, 128, False)
TINY = WindowedCalls(TINY_FP8_ROWS, True, TINY_POOLINGS, Pooling(4, 64, True), (4, 16))
POOLINGS = Pooling(4, 512, True), Pooling(128, 512, False)
FLASH = WindowedCalls(FP8_ROWS, True, POOLINGS, Pooling(4, 128, True), (4, 4096))


def check(target, device, dtype, heads, windowed):
    calls = KernelCalls(
        RowLayout(64, 64, E4M3), dtype, heads, (), writes=False, weights=("FP8",), windowed=windowed
    )
    choice = checked_target(target, torch.device(device), calls)
    assert choice.target == target and len(choice.errors) == 23 + len(windowed.poolings)


def test_kernels_that_agree_pass(modules):  # noqa: F811
    check(INTERPRETED, "cpu", BF16, 2, TINY)


def test_this_gpu_passes_with_the_shapes_of_v4_flash(on_device):
    on_device(check, BF16, 16, FLASH)


def stores_nothing(*arguments):
    pass


def without_sinks(*arguments):
    return reference.windowed.attend(*arguments[:6], None, *arguments[7:])


def without_saving(target, projected, compressor, state, *rest):
    return reference.compressor.compress(
        target, projected, compressor, state._replace(rings=state.rings.clone()), *rest
    )


def without_storing(*arguments):
    *earlier, slots = arguments[:8]
    return reference.compressor.compress(*earlier, torch.full_like(slots, -1), *arguments[8:])


def with_groups_swapped(target, x, weight):
    return reference.linear.grouped_linear(target, x.flip(1), weight)


def with_carry_transposed(target, residual):
    mix = torch.cat([residual.mix[:, :4], residual.mix[:, 4:].view(-1, 4, 4).mT.flatten(1)], 1)
    return reference.hyper_connections.expand(target, residual._replace(mix=mix))


def without_the_output(target, residual, *rest):
    return reference.hyper_connections.collapse(target, residual._replace(output=None), *rest)


@pytest.mark.parametrize(
    ("module", "function", "broken", "probe"),
    [
        ("windowed", "store_rows", stores_nothing, "window row packing"),
        ("windowed", "rotate_and_store", stores_nothing, "window row packing"),
        ("windowed", "attend", without_sinks, "attention to 16"),
        ("compressor", "compress", without_saving, "compressor 4"),
        ("compressor", "compress", without_storing, "compressor 4"),
        ("compressor", "rotate_and_round", stores_nothing, "FP4 index queries"),
        ("linear", "grouped_linear", with_groups_swapped, "FP8 groups, 8 tokens"),
        ("hyper_connections", "expand", with_carry_transposed, "streams, 3 tokens"),
        ("hyper_connections", "collapse", without_the_output, "streams, 3 tokens"),
    ],
)
def test_a_broken_kernel_stops_the_worker(modules, module, function, broken, probe):  # noqa: F811
    modules[f"portable.{module}"] = SimpleNamespace(**vars(getattr(reference, module)) | {function: broken})
    with pytest.raises(ConfigError, match=f"{probe}.* away from the reference"):
        check(INTERPRETED, "cpu", BF16, 2, TINY)


def test_a_wrong_input_for_a_quantised_layer_stops_the_worker(modules):  # noqa: F811
    def collapse(target, residual, mixer, form):
        wrong = mixer._replace(norm=-mixer.norm) if form else mixer
        return reference.hyper_connections.collapse(target, residual, wrong, form)

    broken = vars(reference.hyper_connections) | {"collapse": collapse}
    modules["portable.hyper_connections"] = SimpleNamespace(**broken)
    with pytest.raises(ConfigError, match=r"FP8 layer behind streams .* away from the reference"):
        check(replace(INTERPRETED, arch=89), "cpu", BF16, 2, TINY)

"""A worker never starts on kernels that disagree with the reference."""

import re
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import get_args

import pytest
import torch

from latentserve.cli.main import main
from latentserve.errors import ConfigError
from latentserve.kernels import hopper, lazy, portable
from latentserve.kernels.layout import KeyLayout, RowLayout
from latentserve.kernels.reference import attention as reference
from latentserve.kernels.reference import linear as reference_linear
from latentserve.kernels.reference import prefill as reference_prefill
from latentserve.kernels.selfcheck import KernelCalls, checked_target
from latentserve.kernels.selfcheck_weights import WeightFormat
from latentserve.kernels.target import Backend, Target, find_target

E4M3, CPU = torch.float8_e4m3fn, torch.device("cpu")
HOPPER = Target(Backend.HOPPER, 90, 78, 232_448)
INDEX = KeyLayout(16, E4M3), 2
CALLS = KernelCalls(
    RowLayout(32, 16, E4M3), torch.bfloat16, 4, (1, 2), True, True, (24, 16), INDEX, get_args(WeightFormat)
)


def spoiled(change):
    """Attention that is right until `change` has seen its sparse results."""
    return SimpleNamespace(
        covers=lambda *shape: True,
        plan_decode=reference.plan_decode,
        dense_decode=reference.dense_decode,
        attend=reference_prefill.attend,
        attend_ragged=reference_prefill.attend_ragged,
        attend_masked=reference_prefill.attend_masked,
        sparse_attention=lambda *args: change(*reference.sparse_attention(*args)),
    )


@pytest.fixture
def modules(monkeypatch):
    """References stand in for the GPU's kernels, apart from the folders or modules that a test puts here."""
    replaced = {}

    def stand_in(name):
        folder, kernel = name.split(".")[-2:]
        found = replaced.get(f"{folder}.{kernel}") or replaced.get(folder)
        found = found or import_module(f"latentserve.kernels.reference.{kernel}")
        if isinstance(found, Exception):
            raise found
        return found

    for package in (hopper, portable):
        for name, value in list(vars(package).items()):
            if isinstance(value, ModuleType):
                monkeypatch.delattr(package, name)
    monkeypatch.setattr(lazy, "import_module", stand_in)
    return replaced


def test_kernels_that_agree_are_kept_and_the_random_state_too(modules):
    modules["hopper"], state = spoiled(lambda out, lse: (out, lse)), torch.get_rng_state()
    choice = checked_target(HOPPER, CPU, CALLS)
    assert (choice.target, choice.fell_back, len(choice.errors)) == (HOPPER, False, 36)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (ImportError("no module named gluon"), "ImportError: no module named gluon"),
        (spoiled(lambda out, lse: (out * 1.05, lse)), "sparse attention is 5.*e-02 away"),
        (spoiled(lambda out, lse: (out, lse * 1.4427)), "sparse attention is 4.4e-01 away"),
        (spoiled(lambda out, lse: (out, lse * torch.nan)), "sparse attention is nan away"),
    ],
    ids=["import", "output", "log base", "NaN"],
)
def test_a_broken_hopper_backend_gives_way_with_a_warning(modules, caplog, broken, cause):
    modules["hopper"] = broken
    choice = checked_target(HOPPER, CPU, CALLS)
    assert choice.target == Target(Backend.PORTABLE, 90, 78, 232_448) and choice.fell_back
    assert re.search(cause, choice.reason) and choice.reason in caplog.text


def test_broken_portable_kernels_stop_the_worker(modules):
    modules["hopper"] = modules["portable.attention"] = spoiled(lambda out, lse: (-out, lse))
    with pytest.raises(ConfigError, match=r"portable GPU kernels failed.*sparse attention.*--device cpu"):
        checked_target(HOPPER, CPU, CALLS)


def test_a_matmul_that_disagrees_is_found(modules):
    modules["hopper"] = spoiled(lambda out, lse: (out, lse))
    modules["portable.linear"] = SimpleNamespace(
        **vars(reference_linear) | {"linear": lambda *args: reference_linear.linear(*args).roll(1, 1)}
    )
    with pytest.raises(ConfigError, match="FP8 layer, 8 tokens is"):
        checked_target(HOPPER, CPU, CALLS)


def test_doctor_names_the_device_and_its_kernels(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "kernels: torch (a CPU runs the reference kernels)" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--device=cuda:99", "--device=tpu", "--kernels=fast", "--heads=0"])
def test_doctor_names_a_bad_flag(capsys, flag):
    assert main(["doctor", flag]) == 2
    assert flag.split("=")[0] in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "sm_80"])
def test_doctor_passes_this_gpu(capsys, kernels):
    assert main(["doctor", "--device", "cuda", "--kernels", kernels]) == 0
    printed = capsys.readouterr().out
    assert (
        f"kernels: {find_target(torch.device('cuda'), kernels).backend}" in printed
        and "check: passed" in printed
    )

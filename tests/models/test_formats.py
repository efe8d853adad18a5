"""The packing of 4-bit checkpoints, pinned to words that the formats' own libraries produce."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.kernels.weights import dequantise
from latentserve.model_spec import QuantSpec
from latentserve.models.checkpoint import Checkpoint
from latentserve.models.formats import find_format, part
from tests import tiny_formats
from tests.models.driver import Driver
from tests.tiny_models import Oracle, random_prompt

CODES = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 15]])
AWQ_WORD = 0xF6427531 - 2**32  # AutoAWQ 0.2.9 unpacks this to CODES
COMPRESSED_WORD = 0xF7654321 - 2**32  # compressed-tensors 0.21 packs CODES - 8 to this


def read(folder, tensors, quant, piece):
    save_file({f"m.{name}": t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    source = Checkpoint(folder)
    found = find_format(source, piece, quant, torch.float32)
    for stored in found.stored(piece):
        source.check(stored)
    weight = found.empty((len(piece.rows), len(piece.columns)), [[piece]], torch.device("cpu"))
    found.fill(source, piece, weight, 0)
    return dequantise(weight, torch.float32)


def test_the_test_packers_produce_the_libraries_words():
    assert tiny_formats.words(CODES, tiny_formats.AWQ_ORDER).item() == AWQ_WORD
    assert tiny_formats.words(CODES).item() == COMPRESSED_WORD


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("fp8", QuantSpec("fp8", 128)),
        ("awq", QuantSpec("awq", 64, zero_points=True)),
        ("int4", QuantSpec("compressed-tensors", 64)),
        ("int4-zeros", QuantSpec("compressed-tensors", 64, zero_points=True)),
    ],
)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(range(576), range(320)), (range(192, 576), range(128, 320)), (range(101, 300), range(96, 288))],
)
def test_any_cut_reads_as_that_part_of_the_matrix(tmp_path, name, quant, rows, columns):
    matrix = torch.randn(576, 320, generator=torch.Generator().manual_seed(0))
    tensors, exact = tiny_formats.FORMATS[name][0](matrix)
    found = read(tmp_path, tensors, quant, part("m", 576, 320, rows, columns))
    assert torch.equal(found, exact[rows.start : rows.stop, columns.start : columns.stop])


def overflowing(source, folder):
    """A copy whose first MLP adds more than fp16 can hold to the residual stream."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] = tensors["model.layers.0.mlp.down_proj.weight"] * 1e5
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_fp16_survives_a_residual_stream_beyond_its_range(tiny, tmp_path):
    folder, tokens = overflowing(tiny("v3"), tmp_path / "model"), random_prompt(40)
    oracle = Oracle(folder)
    assert not oracle.model.half()(torch.tensor([tokens])).logits.isfinite().all()
    found = Driver(folder, dtype=torch.float16).logits(tokens, [36])
    torch.testing.assert_close(found, Oracle(folder).logits(tokens), atol=2e-2, rtol=0)

"""A whole model's decode step on the kernels, which fuse more there than in a prompt, and its launches."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from latentserve.engine.limits import Limits
from latentserve.engine.runner.request_slots import RequestSlots
from latentserve.engine.runner.windowed_metadata import metadata_builder
from latentserve.kernels.hopper import few_tokens, top_k
from latentserve.kernels.target import SHARED_MEMORY, Backend, Target
from latentserve.models.attention import latent
from latentserve.models.deepseek_v4 import attention
from tests.engine.dry_run import META, dry_runner
from tests.kernels.layer_cases import error
from tests.models.driver import Driver
from tests.shapes import SHAPES
from tests.tiny_models import random_prompt

V4, V32 = "deepseek-v4-flash-tp4", "deepseek-v3.2-tp16"
SMALL = dict(vocab_size=256, hidden_size=128, num_attention_heads=2, q_lora_rank=128, num_hidden_layers=2)
SMALL |= dict(
    n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=128, index_topk=16, index_n_heads=8
)
OWN = {
    V4: dict(compress_ratios=[128, 4], num_hash_layers=1, o_lora_rank=128, head_dim=128, hc_sinkhorn_iters=2),
    V32: dict(first_k_dense_replace=1, intermediate_size=128, kv_lora_rank=128, n_group=2, topk_group=1),
}


def configured(folder, shape, **changes):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def check_decodes(target, device, folder):
    """After the reference's prompt: a single token, and then two, of which the first ends every block."""
    tokens, options = random_prompt(129), dict(sequences=1, device=device, dummy=True)
    target = replace(target, arch=80)  # FP8 activations would magnify roundings
    found, wanted = (Driver(folder, target=each, **options) for each in (target, Target()))
    wanted.logits(tokens[:126], [126])
    for plane, filled in zip(found.planes, wanted.planes, strict=True):
        plane.copy_(filled)
    for run in (0, 126, tokens[126:127]), (0, 127, tokens[127:]):
        logits = (d.model.logits(d.model.forward(d.step([run], decode=True))) for d in (found, wanted))
        assert error(*logits) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("shape", OWN)
def test_decodes_agree_with_the_reference(everywhere, tmp_path, shape):
    everywhere(check_decodes, configured(tmp_path, shape, **SMALL | OWN[shape]))


class Launches(TorchDispatchMode):
    """Of Triton, CUDA and torch alike, in a dry run."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.count = 0
        monkeypatch.setattr(JITFunction, "run", self.launch)
        for module in few_tokens, top_k:
            monkeypatch.setattr(module, "_kernel", lambda *variant: self)

    def launch(self, *arguments, **options):
        self.count += 1

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        self.count += not call.is_view and "empty" not in str(call)
        return call(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("shape", "changes", "wanted"),
    [
        (V4, {"compress_ratios": [4, 0], "num_hash_layers": 2}, (20, 26)),
        (V4, {"compress_ratios": [0, 4], "num_hash_layers": 1}, (27, 31)),
        (V4, {"compress_ratios": [0, 128], "num_hash_layers": 1}, (24, 29)),
        (V32, {"first_k_dense_replace": 1}, (19, 23)),
    ],
    ids=["v4 window", "v4 ratio 4", "v4 ratio 128", "v3.2"],
)
def test_a_layers_launches_on_hopper_apart_from_attention(tmp_path, monkeypatch, shape, changes, wanted):
    """At batch 1 and 32: what a second layer adds to a model of one."""
    configured(tmp_path, shape, num_hidden_layers=2, n_routed_experts=32, **changes)
    hopper = Target(Backend.HOPPER, 90, 132, SHARED_MEMORY[90])
    runner, _ = dry_runner(monkeypatch, tmp_path, hopper, Limits(128, 8192, 32, 64))
    model, layers = runner._model, runner._model.layers
    builder = metadata_builder(model, RequestSlots(runner.limits, META), runner.pool.planes)
    monkeypatch.setattr(attention, "attend", lambda *arguments, **options: None)
    monkeypatch.setattr(latent, "sparse_attention", lambda target, q, *rest: (q[..., :512], None))

    def launches(batch, num_layers):
        model.layers, zeros = layers[:num_layers], torch.zeros(batch, 1, dtype=torch.int64, device=META)
        step = builder.decode_step(zeros, zeros)
        with Launches(monkeypatch) as counted:
            model.forward(step)
        return counted.count

    launches(1, 1)  # which makes constants
    assert tuple(launches(batch, 2) - launches(batch, 1) for batch in (1, 32)) == wanted

"""Decodes and chunks of every kind in one forward pass, from Python and from graphs."""

import json
from collections import Counter

import pytest
import torch

from latentserve.core.request import Request, Sampling
from latentserve.engine.runner import metadata, piecewise
from latentserve.engine.runner.layout import StepLayout
from latentserve.engine.runner.layout_rules import LayoutRules
from latentserve.engine.sampling import penalties
from latentserve.engine.scheduler.batch import Batch, Chunk, NewRequest
from latentserve.engine.scheduler.scheduler import Scheduler
from latentserve.engine.scheduler.sequence import Mode, Sequence
from latentserve.models.decoder import Decoder
from tests.engine.replay import emulate_graphs
from tests.engine.test_runner import runner_for
from tests.gateway.fakes import EOS, VOCAB, make_folder
from tests.shapes import SHAPES
from tests.tiny_models import Oracle, make_tiny, random_prompt

PREFIX = random_prompt(128)
PROMPTS = [
    random_prompt(5, 1),
    PREFIX + random_prompt(131, 2),
    random_prompt(12, 3),
    PREFIX + random_prompt(19, 4),
    random_prompt(70, 5),
    PREFIX,
    random_prompt(300, 6),
    PREFIX + random_prompt(3, 7),
    random_prompt(1, 8),
]
EXACT = {"kv_cache_dtype": "auto", "dtype": "float32", "max_model_len": 400, "max_num_batched_tokens": 150}
TINY = {"model_type": "deepseek_v3", "vocab_size": VOCAB, "eos_token_id": EOS, "bos_token_id": 0}
TINY |= {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 8}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_nextn_predict_layers": 1}
TINY |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}


def drafts(count):
    return {"speculative_config": json.dumps({"num_speculative_tokens": count})} if count else {}


def serve(runner, requests, on_batch=lambda batch: None):
    """One request arrives before each step. Returns their tokens, and the scheduler's counts."""
    scheduler, arriving = Scheduler(runner.limits), list(enumerate(requests))
    sequences = []
    while True:
        if arriving:
            sequences.append(Sequence(*arriving.pop(0), Mode.WHOLE))
            if (request := sequences[-1].request).sampling.grammar:
                runner.grammars.by_attempt[sequences[-1].attempt] = runner.grammars.cache.open(request)
                runner.grammars.wait_seconds = None
            scheduler.add(sequences[-1])
        if not (step := scheduler.schedule()):
            return [list(s.tokens[len(s.request.prompt) :]) for s in sequences], scheduler.counts
        on_batch(step.batch)
        scheduler.confirm(runner.launch(step.batch, lambda planes, event: None).collect(lambda: None))


@pytest.mark.parametrize("way", ["eager", "emulated graphs", pytest.param("graphs", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "count"), [("v3", 7), ("glm5", 1), ("llama", 0)])
def test_mixed_steps_match_transformers(kind, count, way, tmp_path, monkeypatch):
    folder, seen = make_tiny(kind, tmp_path, mtp=bool(count)), Counter()
    # Small bounds, so that some attention outgrows the graphs.
    monkeypatch.setattr(metadata, "PAGED_CHUNK_TOKENS", 6)
    monkeypatch.setattr(piecewise, "MAX_CONTEXT_ROWS", 256)
    runner = runner_for(
        folder, "cuda" if way == "graphs" else "cpu", max_num_seqs=6, **EXACT, **drafts(count)
    )
    runner.rules = LayoutRules(1 + count, runner.rules.top_k, paged_dense=24, paged_sparse=24)
    monkeypatch.setattr(LayoutRules, "is_masked", lambda rules, chunk: chunk.end % 2)
    if way == "emulated graphs":
        emulate_graphs(monkeypatch)
        runner.capture_graphs()
    for plane in runner.pool.planes:
        plane.fill_(0xFF)

    def note(batch):
        layout = StepLayout.of(batch, runner.rules)
        seen.update(
            name
            for name in ("paged", "expanded", "masked", "sparse")
            if layout.decodes and getattr(layout, name)
        )

    found, _ = serve(runner, [Request("r", tuple(prompt), Sampling(12, 0)) for prompt in PROMPTS], note)
    oracle = Oracle(folder)
    assert found == [oracle.greedy(prompt, 12) for prompt in PROMPTS]
    assert set(seen) == {"paged", "expanded", *["masked", "sparse"] * (kind == "glm5")}


def test_a_prompt_runs_from_graphs_and_announces_each_layer_before_the_next_one_runs(tmp_path, monkeypatch):
    runner, seen = runner_for(make_tiny("v3", tmp_path), **EXACT), {}
    emulate_graphs(monkeypatch)
    runner.capture_graphs()
    for from_python in ("eager_step", "expanded_ranges"):
        monkeypatch.delattr(metadata.MetadataBuilder, from_python)
    planes = runner.pool.planes
    for plane in planes:
        plane.fill_(0xFF)

    def written(count, event):
        seen[count] = [bool((plane[:2] != 0xFF).any(1).all()) for plane in planes]

    request = NewRequest(0, random_prompt(140), 140, [[0, 1, 2]], Sampling(1))
    runner.launch(Batch(new_requests=[request], chunks=[Chunk(0, 0, 140, samples=True)]), written)
    layers = range(len(planes))
    assert len(layers) > 1 and seen == {done + 1: [layer <= done for layer in layers] for done in layers}


def test_a_step_reads_each_weight_once_whatever_it_holds(tmp_path, monkeypatch):
    runner, calls, mixed = (
        runner_for(make_tiny("v32", tmp_path, mtp=True), **EXACT, **drafts(1)),
        Counter(),
        [],
    )
    for name in ("forward", "logits", "draft"):
        real = getattr(Decoder, name)
        monkeypatch.setattr(Decoder, name, lambda *a, n=name, real=real: calls.update([n]) or real(*a))

    def check(batch):
        assert calls["forward"] == calls["draft"] <= 1 and calls["logits"] <= 2  # the second is for drafts
        calls.clear()
        mixed.append(bool(batch.decodes and batch.chunks))

    serve(runner, [Request("r", tuple(prompt), Sampling(6, 0)) for prompt in PROMPTS[:5]], check)
    assert sum(mixed) >= 4


def test_penalties_read_the_tokens_that_exist_and_not_max_tokens(tmp_path, monkeypatch):
    runner, sizes = runner_for(make_tiny("v3", tmp_path), **EXACT), []
    repeat = torch.repeat_interleave
    monkeypatch.setattr(
        penalties.torch,
        "repeat_interleave",
        lambda *a, **k: sizes.append(k["output_size"]) or repeat(*a, **k),
    )
    sampling = Sampling(390, 0, presence_penalty=1, min_tokens=3, stop_token_ids=tuple(range(1, 256)))
    serve(runner, [Request("r", (5,) * 10, sampling)])
    assert sizes[:4] == [10, 11, 12, 13]


def test_drafts_are_accepted_under_a_grammar_and_change_nothing(tmp_path):
    folder = make_folder(tmp_path)
    config = json.loads((SHAPES / "deepseek-v2-lite" / "config.json").read_text()) | TINY
    (folder / "config.json").write_text(json.dumps(config))
    # The first is wide, because random weights draft an allowed token only by chance.
    grammars = ["start: /[ -~]{60}/", "start: /[ab]{25}/", 'start: "a" /[a-c]{1,9}/ "!"', ""]
    requests = [
        Request("r", (5, 6), Sampling(40, 50, seed=seed, grammar=grammar, stop_token_ids=(EOS,)))
        for seed, grammar in enumerate(grammars * 2)
    ]
    plain, drafting = (runner_for(folder, load_format="dummy", **EXACT, **drafts(count)) for count in (0, 3))
    assert serve(drafting, requests)[0] == serve(plain, requests)[0]
    assert serve(drafting, requests[:1])[1].drafts_accepted > 0

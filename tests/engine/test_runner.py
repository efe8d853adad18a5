"""The runner on a real model: padding, graphs, overlap and collectives."""

from dataclasses import replace
from queue import SimpleQueue
from threading import Thread

import pytest
import torch
import torch.distributed as dist

from latentserve.config.settings import WorkerSettings
from latentserve.core.request import Request, Sampling
from latentserve.engine import events
from latentserve.engine.distributed.placement import Placement
from latentserve.engine.loop import Engine
from latentserve.engine.runner.graphs import step_stream
from latentserve.engine.runner.layout_rules import LayoutRules
from latentserve.engine.runner.model_runner import StepSize
from latentserve.engine.sampling.output import PendingOutput
from latentserve.engine.scheduler.batch import Batch, Chunk, NewRequest
from latentserve.engine.scheduler.sequence import Mode
from latentserve.engine.startup.build import build
from latentserve.errors import ConfigError
from latentserve.models.ranks import Ranks
from tests.gateway.fakes import make_folder
from tests.tiny_models import Oracle, make_tiny, random_prompt

SLOTS = 13
DRAFTS = {"speculative_config": '{"num_speculative_tokens": 2}'}


def runner_for(folder, device="cpu", ranks=None, **settings):
    settings = {"num_pages": 48, "max_model_len": 256, "max_num_seqs": SLOTS} | settings
    placement = Placement(torch.device(device), ranks or Ranks())
    return build(WorkerSettings(model=str(folder), **settings), placement).runner


def run(runner, batch, decodes=0, prompt_tokens=0):
    padded = StepSize(decodes, prompt_tokens or decodes * runner.limits.queries, bool(prompt_tokens))
    size = StepSize(*map(max, runner.size_of(batch), padded))
    return runner.run(batch, size, lambda planes, event: None).collect(lambda: None).tokens


def prefill(runner, slots, prompt_tokens=0, **sampling):
    """Into a pool of NaN. Slot i has pages 2i and 2i + 1, and a prompt that nearly fills the first."""
    for plane in runner.pool.planes:
        plane.fill_(0xFF)
    prompts = [random_prompt(60 + slot % 4, slot) for slot in range(slots)]
    batch = Batch(
        new_requests=[
            NewRequest(
                slot, prompt, len(prompt), [[2 * slot, 2 * slot + 1]], Sampling(99, seed=slot, **sampling)
            )
            for slot, prompt in enumerate(prompts)
        ],
        chunks=[Chunk(slot, 0, len(prompt), 0, True, False) for slot, prompt in enumerate(prompts)],
    )
    return run(runner, batch, prompt_tokens=prompt_tokens)


def decode(runner, slots, size=0):
    return [run(runner, Batch(decodes=list(range(slots))), size) for _ in range(6)]


def untouched_from(runner, page):
    return all(bool((plane[page:] == 0xFF).all()) for plane in runner.pool.planes)


def ids(steps):
    return [{slot: [token.id for token in tokens] for slot, tokens in step.items()} for step in steps]


@pytest.mark.parametrize("kind", ["v3", "v32"])
def test_padding_changes_neither_the_tokens_nor_the_pool(kind, tmp_path):
    runner = runner_for(make_tiny(kind, tmp_path, mtp=True), kv_cache_dtype="auto", **DRAFTS)
    wanted = ids([prefill(runner, 3), *decode(runner, 3)])
    assert ids([prefill(runner, 3, prompt_tokens=200), *decode(runner, 3, size=8)]) == wanted
    assert untouched_from(runner, 6)
    prefill(runner, 0, prompt_tokens=10)
    decode(runner, 0, size=4)
    assert untouched_from(runner, 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("v32", DRAFTS)])
def test_short_chunks_leave_the_same_rows_whether_paged_or_not(device, kind, settings, tmp_path, monkeypatch):
    folder = make_tiny(kind, tmp_path, mtp=bool(settings))
    settings = settings | {"kv_cache_dtype": "auto", "dtype": "float32", "max_num_seqs": 2}
    runner, prompt, results = runner_for(folder, device, **settings), random_prompt(100), []
    for short in (False, True):
        monkeypatch.setattr(LayoutRules, "is_paged", lambda self, chunk, short=short: short)
        for plane in runner.pool.planes:
            plane.zero_()
        first, second = (NewRequest(slot, prompt, 100, [[0, 1 + slot]], Sampling(9)) for slot in range(2))
        run(runner, Batch(new_requests=[first], chunks=[Chunk(0, 0, 70, 0, False, False)]))
        written, chunks = [], [Chunk(0, 70, 100, 0, True, False), Chunk(1, 63, 100, 64, True, False)]
        readback = runner.launch(
            Batch(new_requests=[second], chunks=chunks), lambda n, _, to=written: to.append(n)
        )
        tokens = ids([readback.collect(lambda: None).tokens])
        assert written[-1] == len(runner.pool.planes)
        results.append(
            (tokens, torch.cat([plane.view(torch.float32).flatten() for plane in runner.pool.planes]))
        )
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], atol=1e-3, rtol=0)


def test_the_loop_gives_the_same_tokens_when_it_runs_one_step_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(PendingOutput, "done", lambda self: False)  # as on a GPU
    runner = runner_for(make_tiny("v3", tmp_path), kv_cache_dtype="auto", max_num_batched_tokens=48)
    received = SimpleQueue()
    engine = Engine(runner.limits, runner, lambda batch: [received.put(event) for event in batch])
    prompts, outputs = [random_prompt(length) for length in (3, 60, 130)], [[], [], []]
    wanted = [Oracle(tmp_path).greedy(prompt, 10) for prompt in prompts]
    stop = wanted[0][4]
    wanted = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in wanted]
    for attempt, prompt in enumerate(prompts):
        engine.submit(
            attempt, Request("r", tuple(prompt), Sampling(10, 0, stop_token_ids=(stop,))), Mode.WHOLE
        )
    (thread := Thread(target=engine.run, daemon=True)).start()
    finished = 0
    while finished < len(prompts):
        finished += isinstance(event := received.get(timeout=60), events.Finished)
        for attempt, _, token in event.tokens if isinstance(event, events.Produced) else ():
            outputs[attempt].append(token.id)
    engine.stop()
    thread.join()
    assert outputs == wanted


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [
        (Mode.EXPORT, ["launch", [events.Admitted, events.Written]]),
        (Mode.IMPORT, [[events.Admitted], "launch"]),
    ],
)
def test_an_export_is_announced_with_its_first_layer_and_a_reservation_at_once(
    mode, wanted, tmp_path, monkeypatch
):
    runner, received = runner_for(make_tiny("v3", tmp_path)), SimpleQueue()
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda *arguments: received.put("launch") or launch(*arguments))
    engine = Engine(runner.limits, runner, lambda batch: received.put([*map(type, batch)]))
    engine.submit(0, Request("r", random_prompt(70), Sampling(2)), mode)
    (thread := Thread(target=engine.run, daemon=True)).start()
    found = [received.get(timeout=60) for _ in wanted]
    engine.stop()
    thread.join()
    assert found == wanted


def test_a_context_limit_that_cannot_fit_is_refused_with_the_one_that_would(tmp_path):
    folder = make_tiny("v3", tmp_path)
    with pytest.raises(ConfigError, match="--max-model-len 128, or --num-pages 4"):
        runner_for(folder, num_pages=2)
    with pytest.raises(ConfigError, match="Use 5120 or less"):
        runner_for(folder, max_model_len=6000)
    assert runner_for(folder, num_pages=2, max_model_len=0).limits.max_model_len == 128


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "settings"), [("v2", {}), ("v3", DRAFTS), ("v32", DRAFTS)])
def test_graphs_equal_eager_at_every_batch_size_and_never_wait_for_the_device(kind, settings, tmp_path):
    folder = make_tiny(kind, tmp_path, real_widths=True, mtp=bool(settings))
    graphed, eager = (runner_for(folder, "cuda", enforce_eager=flag, **settings) for flag in (False, True))
    for slots in range(1, SLOTS + 1):
        assert prefill(graphed, slots, 896, temperature=3) == prefill(eager, slots, 896, temperature=3)
        size = next(size for size in (1, 2, 4, 8, 12, SLOTS) if size >= slots)
        assert decode(graphed, slots) == decode(eager, slots, size)
        assert untouched_from(graphed, 2 * slots)
    torch.cuda.set_sync_debug_mode("error")
    try:
        request = NewRequest(1, [3] * 70, 70, [[40, 41]], Sampling(9, presence_penalty=1, top_logprobs=2))
        mixed = Batch(new_requests=[request], decodes=[0], chunks=[Chunk(1, 0, 70, 0, True, False)])
        for batch in (mixed, Batch(new_pages=[(0, 0, 2, 42)], decodes=[0, 1])):
            graphed.launch(batch, lambda planes, event: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_work_on_the_step_stream_keeps_its_place_in_the_callers_order():
    x = torch.ones(1 << 16, device="cuda")
    torch.cuda._sleep(1 << 24)
    x += 1
    with step_stream(x.device):
        assert torch.cuda.current_stream() != torch.cuda.default_stream()
        x *= 3
        torch.cuda._sleep(1 << 24)
        x += 4
    assert x.mul(5).eq(50).all()


@pytest.mark.gpu
def test_a_graph_captures_nccl_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    folder, calls, all_reduce = make_tiny("v32", tmp_path, real_widths=True), [], dist.all_reduce

    def counted(*args, **kwargs):
        calls.append(torch.cuda.is_current_stream_capturing())
        return all_reduce(*args, **kwargs)

    plain = runner_for(folder, "cuda")
    monkeypatch.setattr(dist, "all_reduce", counted)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.new_group(backend="nccl")
        ranked = runner_for(folder, "cuda", replace(Ranks(), tensor_group=group, world_group=group))
        assert any(calls)
        assert ids([prefill(ranked, 4)]) == ids([prefill(plain, 4)])
        calls.clear()
        assert ids(decode(ranked, 4)) == ids(decode(plain, 4))
        assert not calls
        del ranked
    finally:
        dist.destroy_process_group()


def test_a_grammar_that_breaks_is_an_error_and_not_an_early_stop(tmp_path):
    folder = make_folder(tmp_path)
    runner = runner_for(folder, load_format="dummy")
    new_requests = [
        NewRequest(slot, [5], 1, [[slot]], Sampling(9, grammar=grammar), slot)
        for slot, grammar in enumerate(['start: "abc"', "start: undefined"])
    ]
    for new in new_requests:
        matcher = runner.grammars.cache.open(Request("r", new.tokens, new.sampling))
        matcher.prepare().result()
        runner.grammars.by_attempt[new.attempt] = matcher
    batch = Batch(new_requests=new_requests, chunks=[Chunk(slot, 0, 1, 0, True, False) for slot in range(2)])
    outcome = runner.launch(batch, lambda planes, event: None).collect(lambda: None)
    assert list(outcome.errors) == [1]

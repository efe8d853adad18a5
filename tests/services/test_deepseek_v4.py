"""DeepSeek-V4 through the real services, whose hand-off carries three cache groups."""

import asyncio

import pytest

from latentserve.gateway.routing.router import Router
from latentserve.gateway.routing.worker_client import WorkerClient
from latentserve.kvtransfer.directory import Directory
from tests.fleet import PATIENCE, Fleet
from tests.gateway.fakes import until
from tests.services.checks import assert_greedy, assert_same, generate_all, total
from tests.tiny_models import random_prompt
from tests.tiny_v4 import V4Oracle, make_tiny_v4

# On and around a light block, the window, a window's page, a chunk, a heavy block and a compressed page.
LENGTHS = [1, *(edge + step for edge in (4, 16, 64, 100, 128, 256) for step in (-1, 0, 1)), 512, 515]
PROMPTS = [random_prompt(length, seed=length) for length in LENGTHS]
FEW = [PROMPTS[LENGTHS.index(length)] for length in (3, 127, 256, 515)]
EXACT = {"kv_cache_dtype": "auto", "max_num_batched_tokens": 100, "max_model_len": 1024, "max_num_seqs": 8}
DRAFTS = {"speculative_config": '{"num_speculative_tokens": 3}'}
HOT = {"temperature": 3, "seed": 5, "max_tokens": 40}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_v4(tmp_path_factory.mktemp("v4"), mtp=True)


@pytest.fixture(scope="module")
def oracle(folder):
    return V4Oracle(folder)


def check_cold_and_cached(fleet, oracle, prompts):
    cold = generate_all(fleet, prompts, max_tokens=8)
    cached = generate_all(fleet, prompts, max_tokens=8)
    assert all(a.route.prefill_worker != a.route.decode_worker for a in cold + cached)
    assert total(fleet.wait_idle(), "prompt_tokens_computed", "decode") == 0
    assert_greedy(oracle, prompts, cold)
    assert_same(cached, cold)
    return [answer.usage.cached_tokens for answer in cached]


def test_answers_match_around_every_boundary_cold_and_cached(folder, oracle):
    with Fleet(folder, **EXACT) as fleet:
        cached = check_cold_and_cached(fleet, oracle, PROMPTS)
    assert cached == [length // 256 * 256 for length in LENGTHS]


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "decode"), [("tensor", "data"), ("data", "tensor")])
def test_two_ranks_match_too(folder, oracle, prefill, decode):
    shapes = {
        "tensor": {"tensor_parallel_size": 2},
        "data": {"data_parallel_size": 2, "enable_expert_parallel": True},
    }
    with Fleet(folder, prefill=0, decode=0, **EXACT, **DRAFTS) as fleet:
        fleet.start("prefill", **shapes[prefill])
        fleet.start("decode", **shapes[decode])
        fleet.wait_ready()
        assert any(check_cold_and_cached(fleet, oracle, PROMPTS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [({}, {"tensor_parallel_size": 2}), ({"data_parallel_size": 2, "enable_expert_parallel": True}, {})],
    ids=["one rank to tensor parallel", "expert parallel to one rank"],
)
def test_a_checkpoint_in_the_released_formats_matches_its_dequantised_weights(tmp_path, prefill, decode):
    layers = dict(num_hidden_layers=3, compress_ratios=[0, 4, 128], n_routed_experts=4)
    folder = make_tiny_v4(tmp_path, quant="fp4", mtp=True, **layers)
    with Fleet(folder, prefill=0, decode=0, **EXACT, **DRAFTS) as fleet:
        fleet.start("prefill", **prefill)
        fleet.start("decode", **decode)
        fleet.wait_ready()
        check_cold_and_cached(fleet, V4Oracle(folder), [FEW[0], FEW[2]])


@pytest.mark.slow
def test_a_checkpoint_from_save_pretrained_matches(tmp_path):
    with Fleet(make_tiny_v4(tmp_path), prefill=0, **EXACT) as fleet:
        assert_greedy(V4Oracle(tmp_path), FEW[:2], generate_all(fleet, FEW[:2]))


@pytest.mark.slow
def test_rejected_drafts_leave_no_trace_in_windows_or_compressors(folder, oracle):
    prompts = [random_prompt(length) for length in (110, 240)]  # their answers cross 128 and 256
    with Fleet(folder, **EXACT, **DRAFTS) as fleet:
        answers = generate_all(fleet, prompts, **HOT)
        status = fleet.wait_idle()
    assert 0.1 < total(status, "drafts_accepted") / total(status, "drafts_proposed") < 0.9
    for prompt, answer in zip(prompts, answers, strict=True):
        assert list(answer.logprobs) == pytest.approx(oracle.logprobs(prompt, answer.token_ids), abs=1e-3)


@pytest.mark.slow
def test_choices_and_prompt_log_probabilities_match_where_the_prompt_is_cached(folder, oracle):
    with Fleet(folder, **EXACT, **DRAFTS) as fleet:
        for prompt in random_prompt(256), random_prompt(262):
            fields = HOT | {"max_tokens": 8, "ignore_eos": True, "logprobs": True}
            choices = fleet.client.complete(token_ids=prompt, n=3, **fields).choices
            scored = fleet.client.generate(token_ids=prompt, prompt_logprobs=True, **fields)
            assert len({tuple(choice.token_ids) for choice in choices}) == 3
            for answer in (*choices, scored):
                wanted = oracle.logprobs(prompt, answer.token_ids)
                assert list(answer.logprobs) == pytest.approx(wanted, abs=1e-3)
            wanted = oracle.logprobs(prompt[:1], prompt[1:])
            assert list(scored.prompt_logprobs) == pytest.approx(wanted, abs=1e-3)


def test_the_next_turn_resumes_from_the_answer_and_sends_only_what_is_new(folder, oracle):
    first = random_prompt(250)
    with Fleet(folder, **EXACT) as fleet:
        (answer,) = generate_all(fleet, [first], max_tokens=20)
        second = [*first, *answer.token_ids, *random_prompt(30, 1)]
        (reply,) = generate_all(fleet, [second])
        third = [*second, *reply.token_ids, *random_prompt(5, 2)]
        (last,) = generate_all(fleet, [third])
    assert reply.route.pages_transferred == 3  # one of compressed rows, one of the window, and the state
    assert last.usage.cached_tokens == 256
    assert_greedy(oracle, [second, third], [reply, last])


@pytest.mark.slow
async def test_another_gateway_finds_the_worker_that_holds_a_prefix(folder):
    prompt = random_prompt(260)
    with Fleet(folder, prefill=0, decode=2, **EXACT) as fleet:
        holder = fleet.client.generate(token_ids=prompt, max_tokens=2).route.decode_worker
        settings = fleet.gateways[0].settings
        directory = Directory(settings.redis)
        router = Router(directory, settings.cluster_secret)
        workers = [WorkerClient(settings, record, lambda: None) for record in await directory.workers()]
        connections = [asyncio.create_task(worker.run()) for worker in workers]
        await until(lambda: all(worker.connected for worker in workers))
        async with asyncio.timeout(PATIENCE):  # a worker writes to Redis in the background
            while not any(
                (match := await router.match(workers, prompt, "", is_scored=False)).listed_blocks.values()
            ):
                await asyncio.sleep(0.05)
        for connection in connections:
            connection.cancel()
        await directory.close()
    missing = {worker.id == holder: match.num_missing_tokens(worker) for worker in workers}
    assert missing == {True: 4, False: 260}


@pytest.mark.slow
@pytest.mark.parametrize("swap_space", [0, 0.1])
def test_a_preempted_stream_goes_on_unchanged(folder, oracle, swap_space):
    prompts = [random_prompt(240, seed) for seed in range(3)]
    sizes = EXACT | {"num_pages": 20, "swap_space": swap_space}
    with Fleet(folder, prefill=0, **sizes, **DRAFTS) as fleet:
        answers = generate_all(fleet, prompts, max_tokens=40)
        assert total(fleet.wait_idle(), "preemptions") > 0
    assert_greedy(oracle, prompts, answers)


@pytest.mark.slow
def test_a_stream_moves_to_another_worker_when_its_own_dies(folder, oracle):
    prompt, tokens, logprobs = random_prompt(250), [], []
    with Fleet(folder, decode=0, **EXACT) as fleet:
        decode = fleet.start("decode")
        fleet.wait_ready()
        fields = {"max_tokens": 150, "temperature": 0, "ignore_eos": True, "logprobs": True}
        for delta in fleet.client.stream(token_ids=prompt, **fields):
            if len(tokens) < 10 <= len(tokens) + len(delta.token_ids):
                decode.kill()
            tokens += delta.token_ids
            logprobs += delta.logprobs
        assert total(fleet.status(), "tokens_generated", "prefill") > 2
    assert logprobs == pytest.approx(oracle.logprobs(prompt, tokens), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "sm_80"])
def test_on_a_gpu_with_graphs_and_drafts_float32_matches(folder, oracle, kernels):
    settings = EXACT | DRAFTS | {"max_num_batched_tokens": 600, "max_num_seqs": 4, "kernels": kernels}
    with Fleet(folder, device="cuda", dtype="float32", num_pages=64, **settings) as fleet:
        answers = generate_all(fleet, FEW)
        assert all(worker["cuda_graphs"] for worker in fleet.status()["workers"])
    assert_greedy(oracle, FEW, answers)

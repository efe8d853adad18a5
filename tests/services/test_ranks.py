"""Deployments of several ranks give a single rank's answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet import Fleet, wait_until
from tests.services.checks import EXACT, PROMPTS, assert_same, generate_all, total
from tests.tiny_models import make_tiny

HOT = {"temperature": 3, "seed": 5, "frequency_penalty": 0.5}
DRAFTS = {"speculative_config": '{"num_speculative_tokens": 2}'}
MODELS = {"dense": ("v3", None, {}), "fp8": ("v3", "fp8", DRAFTS), "sparse-awq": ("v32", "awq", DRAFTS)}
SHAPES = {
    "tp1": {},
    "tp2": {"tensor_parallel_size": 2},
    "tp4": {"tensor_parallel_size": 4},
    "dp2": {"data_parallel_size": 2, "enable_expert_parallel": True},
    "dp2-tp2": {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
}


def answers_of(fleet, salt=""):
    return generate_all(fleet, PROMPTS, cache_salt=salt) + generate_all(
        fleet, PROMPTS, cache_salt=salt, **HOT
    )


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """By model: its folder, its settings, and what one rank answers without drafts."""
    made = {}

    def get(name):
        if name not in made:
            kind, quant, settings = MODELS[name]
            folder = make_tiny(kind, tmp_path_factory.mktemp(name), quant=quant, mtp=True)
            with Fleet(folder, **EXACT) as fleet:
                made[name] = folder, EXACT | settings, answers_of(fleet)
        return made[name]

    return get


def check_pairs(model, prefills, decodes):
    folder, settings, wanted = model
    with Fleet(folder, prefill=0, decode=0, **settings) as fleet:
        for prefill in prefills:
            first = fleet.start("prefill", **SHAPES[prefill])
            for decode in decodes:
                second = fleet.start("decode", **SHAPES[decode])
                fleet.wait_ready()
                assert_same(answers_of(fleet, salt=decode), wanted)
                status = fleet.wait_idle()
                assert total(status, "handoffs_completed", "decode") == len(wanted)
                assert total(status, "prompt_tokens_computed", "decode") == 0
                second.terminate()
                assert second.wait() == 0
            first.terminate()
            assert first.wait() == 0


@pytest.mark.parametrize(("prefill", "decode"), [("tp2", "dp2"), ("dp2", "tp2")])
def test_prefill_and_decode_may_differ_in_every_size(single, prefill, decode):
    check_pairs(single("sparse-awq"), [prefill], [decode])


@pytest.mark.slow
@pytest.mark.parametrize("prefill", SHAPES)
@pytest.mark.parametrize("model", MODELS)
def test_every_pairing_matches_a_single_rank(single, model, prefill):
    check_pairs(single(model), [prefill], SHAPES)


def test_swapped_pages_come_back_to_every_rank(single):
    folder, settings, _ = single("dense")
    prompts = [prompt[:60] for prompt in PROMPTS[1:]]
    with Fleet(folder, prefill=0, **settings) as fleet:
        wanted = generate_all(fleet, prompts, max_tokens=80)
    with Fleet(folder, prefill=0, num_pages=4, swap_space=0.1, **SHAPES["tp2"], **settings) as fleet:
        assert_same(generate_all(fleet, prompts, max_tokens=80), wanted)
        assert total(fleet.wait_idle(), "preemptions") > 0


@pytest.mark.parametrize("shape", ["tp2", "dp2"])
def test_a_dead_rank_ends_its_deployment_and_its_requests_move(single, shape):
    folder, settings, _ = single("dense")
    with Fleet(folder, prefill=0, **settings) as fleet, ThreadPoolExecutor() as pool:
        wanted = generate_all(fleet, PROMPTS, max_tokens=150, **HOT)
        fleet.decode[0].kill()
        deployment = fleet.start("decode", **SHAPES[shape])
        fleet.wait_ready()
        running = pool.submit(generate_all, fleet, PROMPTS, max_tokens=150, **HOT)
        wait_until(lambda: fleet.worker_status(deployment)["tokens_generated"])
        deployment.ranks[1].kill()
        fleet.start("decode")
        assert deployment.wait(20) != 0
        assert_same(answers := running.result(), wanted)
    assert any(answer.route.attempts > 1 for answer in answers)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_match_one_rank(tmp_path):
    folder = make_tiny("v32", tmp_path)
    on_gpu = EXACT | {"device": "cuda", "distributed_backend": "gloo", "enforce_eager": True, "prefill": 0}
    with Fleet(folder, **on_gpu) as fleet:
        wanted = answers_of(fleet)
    with Fleet(folder, **on_gpu, **SHAPES["tp2"]) as fleet:
        assert_same(answers_of(fleet), wanted)

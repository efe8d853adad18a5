"""What moves between the workers, and what is left afterwards."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from latentserve.client import CallFailed
from tests.fleet import Fleet, wait_until
from tests.services.checks import EXACT, assert_greedy, generate_all, total
from tests.tiny_models import Oracle, make_tiny, random_prompt

PAGE_BYTES = 64 * 3 * (656 + 132)  # three layers of rows and index keys
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny("v32", tmp_path_factory.mktemp("model"), real_widths=True)


@pytest.fixture(scope="module")
def fleet(folder):
    with Fleet(folder, max_num_seqs=2, max_queue=1) as fleet:
        yield fleet


def test_decode_gets_the_prompt_as_fp8_pages_and_never_computes_it(fleet):
    before = fleet.wait_idle()
    (answer,) = generate_all(fleet, [random_prompt(200)])
    after = fleet.wait_idle()

    def added(counter, role):
        return total(after, counter, role) - total(before, counter, role)

    assert [added("prompt_tokens_computed", role) for role in ("prefill", "decode")] == [200, 0]
    assert [added("tokens_generated", role) for role in ("prefill", "decode")] == [1, 11]
    assert [added("handoffs_completed", role) for role in ("prefill", "decode")] == [1, 1]
    assert answer.route.bytes_transferred == added("bytes_transferred", "decode") == 4 * PAGE_BYTES


def test_a_repeated_prompt_sends_one_page_and_another_tenant_shares_nothing(fleet):
    prompt = random_prompt(200, seed=1)
    answers = [generate_all(fleet, [prompt], cache_salt=salt)[0] for salt in ("a", "a", "b")]
    assert [(a.usage.cached_tokens, a.route.pages_transferred) for a in answers] == [(0, 4), (192, 1), (0, 4)]


def test_nothing_is_held_after_finished_cancelled_expired_and_refused_requests(fleet):
    def outcome(**fields):
        try:
            return fleet.client.generate(**fields).finish_reason
        except CallFailed as error:
            return error.code

    streams = [fleet.client.stream(token_ids=random_prompt(70, seed), **ENDLESS) for seed in (2, 3)]
    for stream in streams:
        next(stream)
    assert total(busy := fleet.status(), "requests") >= 2
    assert sum(worker["pages"]["in_use"] for worker in busy["workers"]) >= 4
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(outcome, token_ids=[5, 6], max_tokens=3, ignore_eos=True)
        wait_until(lambda: total(fleet.status(), "waiting"), what="a full queue")
        assert outcome(token_ids=[7], max_tokens=3) == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert outcome(token_ids=[256]) == grpc.StatusCode.INVALID_ARGUMENT
        for stream in streams:
            stream.close()
        assert not isinstance(queued.result(), grpc.StatusCode)
    for seed, timeout in enumerate((0.002, 0.01, 0.05, 0.2), 4):
        late = outcome(token_ids=random_prompt(900, seed), timeout=timeout, **ENDLESS)
        assert late == grpc.StatusCode.DEADLINE_EXCEEDED
    status = fleet.wait_idle()
    assert status["open_handoffs"] == 0
    for pages in (worker["pages"] for worker in status["workers"]):
        assert (pages["in_use"], pages["free"] + pages["cached"]) == (0, pages["total"])
    assert len(generate_all(fleet, [[3, 4]])[0].token_ids) == 12


@pytest.mark.parametrize("swap_space", [0, 0.1])
def test_preempted_requests_resume_where_they_were(folder, swap_space):
    prompts = [random_prompt(60, seed) for seed in range(3)]
    with Fleet(folder, num_pages=5, swap_space=swap_space, **EXACT) as fleet:
        answers = generate_all(fleet, prompts, max_tokens=140)
        status = fleet.wait_idle()
    assert total(status, "preemptions") > 0
    assert (total(status, "prompt_tokens_computed", "decode") == 0) == bool(swap_space)
    assert_greedy(Oracle(folder), prompts, answers)


def test_a_decode_worker_computes_a_short_remainder_itself(folder):
    prompts = [random_prompt(130), random_prompt(130) + [9] * 20]
    with Fleet(folder, local_prefill_below=32, **EXACT) as fleet:
        answers = [generate_all(fleet, [prompt])[0] for prompt in prompts]
        assert total(fleet.wait_idle(), "prompt_tokens_computed", "decode") == 22
    assert [answer.route.transport for answer in answers] == ["tcp", ""]
    assert_greedy(Oracle(folder), prompts, answers)

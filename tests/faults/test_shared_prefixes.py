"""Requests that arrive together with one prefix, through real services, by the workers' own counters."""

import json
import secrets
from collections import Counter
from functools import partial
from urllib.request import Request, urlopen

import pytest

from tests.faults.rig import Rig, request, same
from tests.faults.stages import INSIDE_PAGES
from tests.fleet import wait_until
from tests.services.checks import total
from tests.tiny_models import random_prompt

PREFIX, PREFIX_PAGES, TAIL, CROWD = 512, 8, 10, 16


@pytest.fixture(scope="module")
def rigs(model):
    """By the number of workers in each pool."""
    # Or a request would repeat a prefix's last tokens, or not, by the step at which it arrived.
    counted = partial(Rig, model, awaits_any_prefix=True)
    with counted() as pair, counted(prefill=2, decode=2) as pools:
        yield {1: pair, 2: pools}


@pytest.fixture(params=[1, 2], ids=["one pair", "two in each pool"])
def rig(rigs, request):
    yield (rig := rigs[request.param])
    rig.heal()
    assert rig.lasting_leaks() == [] and rig.audit_pages()[1] == 0


class Crowd:
    """Requests whose common prefix no worker has seen, and what the workers have done since."""

    def __init__(self, rig, tail=TAIL):
        self.rig, self.salt = rig, secrets.token_hex(8)
        prompts = [random_prompt(PREFIX) + random_prompt(tail, number + 1) for number in range(CROWD)]
        self.requests = [request(token_ids=prompt, max_tokens=3, cache_salt=self.salt) for prompt in prompts]
        route = rig.expected(self.requests[0]).route
        self._page_bytes = route.bytes_transferred / route.pages_transferred
        self._before = rig.wait_idle()

    def hold_prefill(self, after_steps=0):
        for worker in self.rig.prefill:
            worker.controls.compiling = True  # so that it may stand still for long
            worker.controls.steps = after_steps

    def send(self, requests):
        """Returns once the decode workers have them all."""
        wanted = total(self.rig.status(), "requests", "decode") + len(requests)
        streams = [self.rig.stream(fields) for fields in requests]
        wait_until(lambda: total(self.rig.status(), "requests", "decode") == wanted, 30, "the requests")
        return streams

    def finish(self, streams):
        for worker in self.rig.prefill:
            worker.controls.free()
        return [stream.result().route for stream in streams]

    def count(self):
        """Prompt tokens computed anywhere, and pages sent, whether or not they arrived."""
        after = self.rig.wait_idle()
        computed = total(after, "prompt_tokens_computed") - total(self._before, "prompt_tokens_computed")
        sent = [total(status, "bytes_transferred", "prefill") for status in (self._before, after)]
        return computed, (sent[1] - sent[0]) / self._page_bytes

    def are_right(self, streams):
        return all(same(stream.result(), self.rig.expected(stream.fields)) for stream in streams)


def test_a_cold_prefix_is_computed_once_and_sent_to_each_decode_worker_once(rig):
    crowd = Crowd(rig)
    crowd.hold_prefill()
    routes = crowd.finish(streams := crowd.send(crowd.requests))
    assert crowd.count() == (PREFIX + CROWD * TAIL, len(rig.decode) * PREFIX_PAGES + CROWD)
    assert list(Counter(route.decode_worker for route in routes).values()) == [
        CROWD // len(rig.decode)
    ] * len(rig.decode)
    assert crowd.are_right(streams)


def test_the_choices_of_one_request_share_its_prompt(rig):
    crowd, gateway = Crowd(rig), rig.gateways[0]
    body = {"prompt": crowd.requests[0]["token_ids"], "n": 8, "max_tokens": 8, "cache_salt": crowd.salt}
    body |= {"model": gateway.settings.model, "ignore_eos": True}
    call = Request(
        f"{gateway.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urlopen(call, timeout=60) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == 8 * 8
    assert crowd.count() == (PREFIX + 8 * TAIL, len(rig.decode) * PREFIX_PAGES + 8)


def test_the_others_go_on_from_where_a_cancelled_first_request_got_to(rig):
    crowd, chunk = Crowd(rig), rig.settings["max_num_batched_tokens"]
    crowd.hold_prefill(after_steps=2)
    (first,) = crowd.send(crowd.requests[:1])
    wait_until(lambda: total(rig.status(), "requests", "prefill"), 30, "its prefill")
    wait_until(lambda: any(worker.controls.held for worker in rig.prefill), 30, "half of the prefix")
    others = crowd.send(crowd.requests[1:])
    first.cancel()
    wait_until(lambda: not rig.holdings(first.fields), 30, "the workers to let go")
    assert {route.attempts for route in crowd.finish(others)} == {1}
    computed, pages = crowd.count()
    # The step that was running is lost, as are the pages that were on their way.
    assert PREFIX <= computed - len(others) * TAIL <= PREFIX + chunk
    assert 0 <= pages - len(others) - len(rig.decode) * PREFIX_PAGES <= 2 * chunk // 64
    assert crowd.are_right(others)


def test_a_corrupt_transfer_of_the_prefix_costs_only_its_own_request_a_retry(rig):
    crowd = Crowd(rig)
    crowd.hold_prefill()
    streams = crowd.send(crowd.requests)
    wait_until(lambda: any(worker.controls.held for worker in rig.prefill), 30, "the prefix to be begun")
    (sender,) = (worker for worker in rig.prefill if worker.controls.held)
    sender.pages.arm("flip", INSIDE_PAGES)
    assert Counter(route.attempts for route in crowd.finish(streams)) == {1: CROWD - 1, 2: 1}
    computed, pages = crowd.count()
    # The retry prefers another sender, which has to compute the prefix.
    lost = rig.settings["max_num_batched_tokens"] + TAIL
    assert computed <= len(rig.prefill) * PREFIX + CROWD * TAIL + lost
    assert pages <= (len(rig.decode) + 1) * PREFIX_PAGES + CROWD + 1
    assert crowd.are_right(streams)


@pytest.mark.parametrize("rig", [2], indirect=True)
def test_a_hot_prefix_uses_every_decode_worker_and_spills_once_the_queue_is_longer_than_itself(rig):
    crowd = Crowd(rig, tail=100)
    home = rig.stream(crowd.requests[0]).result().route.prefill_worker
    crowd.hold_prefill()
    streams = crowd.send(crowd.requests[1:6]) + crowd.send(crowd.requests[6:])
    routes = crowd.finish(streams)
    assert {route.prefill_worker for route in routes[:5]} == {home}
    assert len({route.prefill_worker for route in routes}) == 2
    assert sorted(Counter(route.decode_worker for route in routes).values()) == [7, 8]
    assert crowd.count() == (2 * PREFIX + CROWD * 100, 2 * PREFIX_PAGES + CROWD * 2)
    assert crowd.are_right(streams)

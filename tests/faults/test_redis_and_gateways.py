"""Redis that goes away, gateways that die, and clients that stop reading."""

import time

import pytest
from grpc import StatusCode

from latentserve.client import CallFailed
from latentserve.kvtransfer.records import LEASE_SECONDS
from tests.faults.rig import SLACK, Load, request, same
from tests.faults.stages import STAGES, held_at
from tests.fleet import wait_until


@pytest.mark.parametrize("fault", [pytest.param("pause", marks=pytest.mark.slow), "kill", "flush"])
def test_without_redis_streams_go_on_and_its_records_are_right_10_s_after_its_return(rig, fault):
    rig.add("decode")  # with a choice of workers, routing reads Redis
    ids = {rig.id_of(worker) for worker in rig.workers}
    with Load(rig, clients=2) as load:
        for worker in rig.decode:
            worker.controls.step_seconds = 0.05
        long = rig.stream(request(max_tokens=800))
        long.wait_for(2)
        getattr(rig.redis, fault)()
        if fault != "flush":
            wait_until(lambda: "Redis" in " ".join(rig.status()["notes"]), 30, "status to mention Redis")
            with pytest.raises(CallFailed, match=r"UNAVAILABLE.*Redis"):
                rig.holdings(long.fields)
        time.sleep(LEASE_SECONDS if fault == "pause" else 0)  # every lease lapses
        load.wait_for_more()
        long.wait_for(long.count + 2)
        rig.redis.start() if fault == "kill" else rig.redis.resume()
        wait_until(lambda: rig.holdings(long.fields) == {"decode": "running"}, 10, "the ledger to be right")
    long.cancel()
    assert not load.retried and {rig.id_of(worker) for worker in rig.workers} == ids
    assert rig.lasting_leaks() == []


@pytest.mark.parametrize(
    ("fault", "stage"),
    [*(("kill", stage) for stage in STAGES), pytest.param("pause", "fetching", marks=pytest.mark.slow)],
)
def test_a_dead_gateways_requests_end_within_a_lease_and_another_serves(rig, fault, stage):
    other = rig.add("gateway")
    fields = request(max_tokens=800)
    stream = held_at(rig, stage, fields)
    getattr(rig.gateways[0], fault)()
    for worker in rig.workers:
        worker.controls.free()
        worker.controls.step_seconds = 0.05  # it would not finish by itself
        worker.link.heal()
    assert rig.lasting_leaks(gateway=other) == []
    rig.prefill[0].pages.heal()
    assert same(rig.stream(request(), other).result(), rig.expected(request()))
    if fault == "kill":
        assert stream.error().code is StatusCode.UNAVAILABLE
    stream.cancel()


@pytest.mark.slow
def test_a_gateway_that_was_frozen_does_not_blame_its_requests_for_the_dropped_links(rig):
    # All its links have gone at once, so a request can meet several before the gateway knows.
    gateway, fields = rig.add("gateway", max_attempts=1), request(max_tokens=200)
    expected = rig.expected(fields)
    rig.decode[0].controls.step_seconds = 0.1
    stream = rig.stream(fields, gateway)
    stream.wait_for(2)
    gateway.pause()
    assert rig.lasting_leaks() == []
    rig.decode[0].controls.free()
    gateway.resume()
    assert same(stream.result(), expected) and stream.result().route.attempts > 1


@pytest.mark.slow
def test_a_link_that_comes_back_within_a_lease_of_its_loss_does_not_use_up_the_last_attempt(rig):
    gateway, fields = rig.add("gateway", max_attempts=1), request(max_tokens=200)
    expected, worker = rig.expected(fields), rig.decode[0]
    worker.controls.step_seconds = 0.1
    stream = rig.stream(fields, gateway)
    stream.wait_for(2)
    worker.link.swallow()
    time.sleep(LEASE_SECONDS + 2.5)  # the first lease is the silence that makes it lost
    worker.controls.free()
    worker.link.heal()
    assert same(stream.result(), expected) and stream.result().route.attempts > 1


@pytest.mark.parametrize("patience", [30, 0.1])
def test_sigterm_on_a_gateway_finishes_a_stream_or_fails_it_clearly(rig, patience):
    gateway = rig.add("gateway", drain_timeout=patience)
    rig.decode[0].controls.steps = 3
    stream = rig.stream(request(), gateway)
    stream.wait_for(4)
    gateway.terminate()
    if patience > SLACK:
        wait_until(lambda: "This gateway is draining." in rig.status(gateway)["notes"])
        assert rig.stream(request(), gateway).error().code is StatusCode.UNAVAILABLE
        rig.decode[0].controls.free()
        assert same(stream.result(), rig.expected(request()))
    else:
        assert stream.error().code is StatusCode.UNAVAILABLE
    assert gateway.wait() == 0


def test_answers_that_are_read_late_hold_no_page_and_come_whole(rig):
    fields = request(10, max_tokens=100, top_logprobs=20, logprobs=True)
    unread = [rig.client.stream(**fields) for _ in range(8)]
    firsts = [next(stream) for stream in unread]
    assert same(rig.stream(request()).result(), rig.expected(request()))
    assert rig.lasting_leaks(120) == []
    for first, rest in zip(firsts, unread, strict=True):
        assert len(first.token_ids) + sum(len(delta.token_ids) for delta in rest) == 100

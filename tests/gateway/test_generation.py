"""Retries, moves, routing and limits, against workers that fail on cue."""

import asyncio
import gc
import ssl
import time

import aiohttp
import pytest
from grpc import StatusCode

from latentserve.client import CallFailed, join
from latentserve.errors import ConfigError
from latentserve.gateway.routing import generation, routed_prompts, worker_client
from latentserve.kvtransfer.records import WorkerRecord
from latentserve.proto import worker_pb2 as pb
from latentserve.runtime import security
from tests.certificates import make_certificates
from tests.gateway.fakes import FakeWorker, expected, until
from tests.redis_server import free_port

ASK = {"prompt": "hello", "max_tokens": 10, "seed": 3}
ANSWER = expected(b"hello", 10, seed=3)


async def begun(rig, tokens, **fields):
    """A stream from which `tokens` tokens were read, and its messages so far."""
    stream, deltas = rig.client.stream(**ASK | fields), []
    while len(join(deltas).token_ids) < tokens:
        deltas.append(await anext(stream))
    return stream, deltas


async def finished(stream, deltas):
    return join([*deltas, *[delta async for delta in stream]])


def stick(worker):
    worker.report.state = pb.Report.STATE_STUCK


def drain(worker):
    worker.report.state = pb.Report.STATE_DRAINING
    worker.give_back()


def skip_a_token(worker):
    worker.emit_token(next(iter(worker.attempts)), 5, 0)


@pytest.mark.parametrize("fault", ["die", "freeze", stick, drain, skip_a_token])
async def test_a_stream_goes_on_elsewhere_from_the_tokens_so_far(rig, monkeypatch, fault):
    prefill, first = await rig.pair()
    first.stall_at = 4
    stream, deltas = await begun(rig, 4)
    second = await rig.worker("decode")
    await rig.state(second, "ready")
    if fault == "die":
        await first.die()
    elif fault == "freeze":
        monkeypatch.setattr(worker_client, "LEASE_SECONDS", 1.0)
        first.silent = True
    else:
        fault(first)

    answer = await finished(stream, deltas)
    assert list(answer.token_ids) == ANSWER
    assert (answer.route.attempts, answer.route.decode_worker) == (2, second.id)
    before, after = (job.job for job in prefill.received("prefill"))
    assert (list(after.output), after.sampling) == (ANSWER[:4], before.sampling)
    await rig.idle()


async def test_a_move_keeps_a_half_matched_stop_string_and_drops_the_old_attempts_tokens(rig):
    _, decode = await rig.pair()
    rig.say("abc STOP def")
    decode.stall_at = 6
    stream, deltas = await begun(rig, 6, stop=["STOP"], prompt_logprobs=True)
    (old,) = decode.attempts
    decode.give_back()
    decode.emit_token(old, 6, ord("!"))
    answer = await finished(stream, deltas)
    assert (answer.text, len(answer.prompt_logprobs), answer.route.attempts) == ("abc ", 4, 2)


async def test_a_stall_of_the_gateway_is_not_a_silent_worker(rig, monkeypatch):
    _, decode = await rig.pair()
    monkeypatch.setattr(worker_client, "LEASE_SECONDS", 1.0)
    time.sleep(1.2)
    assert (await rig.client.generate(**ASK)).route.attempts == 1
    assert decode.connections == 1


async def test_a_prefill_worker_that_dies_is_replaced_on_its_port(rig):
    prefill, decode = await rig.pair()
    prefill.hold = {"prefill"}
    call = asyncio.create_task(rig.client.generate(**ASK))
    await until(lambda: prefill.attempts)
    await prefill.die()
    assert list((await call).token_ids) == ANSWER

    successor = await rig.worker("prefill", port=prefill.port)
    await rig.state(successor, "ready")
    await rig.status(lambda status: any("taken its address" in w["problem"] for w in status["workers"]))
    assert (await rig.client.generate(**ASK)).route.prefill_worker == successor.id
    await prefill.ledger.close()
    await rig.status(lambda status: [w["id"] for w in status["workers"]] == [successor.id, decode.id])


async def test_transfers_that_keep_failing_fall_back_to_one_worker(rig):
    prefill, decode = await rig.pair(max_attempts=1)
    decode.fail["fetch"] = "TRANSFER"
    answer = await rig.client.generate(**ASK)
    assert (list(answer.token_ids), answer.route.attempts, answer.route.transport) == (ANSWER, 3, "")
    assert f"Pages from {prefill.id} do not reach {decode.id}" in (await rig.client.status())["notes"][0]
    assert (await rig.client.generate(**ASK)).route.attempts == 1
    await rig.idle()


async def test_a_sender_whose_pages_never_arrive_is_passed_over_though_no_request_meets_it_twice(rig):
    broken, _ = await rig.worker("prefill"), await rig.worker("prefill", queued_tokens=1000)
    decode = await rig.worker("decode")
    await rig.gateway()
    broken.stall_at = 0

    async def fail_together(count):
        calls = [asyncio.create_task(rig.client.generate(**ASK)) for _ in range(count)]
        await until(lambda: len(broken.attempts) == count)
        for attempt in list(broken.attempts):
            decode.emit(attempt, failed=pb.Failed(cause="CAUSE_TRANSFER"))
        assert [(await call).route.attempts for call in calls] == [2] * count
        await rig.idle()
        return (await rig.client.status())["notes"]

    assert await fail_together(3) == []  # one reset connection
    broken.stall_at = None
    assert (await rig.client.generate(**ASK)).route.prefill_worker == broken.id
    broken.stall_at = 0
    assert await fail_together(1) == []  # a transfer worked in between
    assert f"Pages from {broken.id} do not reach {decode.id}" in " ".join(await fail_together(1))
    assert (await rig.client.generate(**ASK)).route.attempts == 1


async def test_a_link_outlives_tls_files_that_cannot_be_read_for_a_moment(rig, monkeypatch):
    worker = await rig.worker("decode")
    await rig.gateway()

    def half_written(*_):
        raise ConfigError("Cannot load cert.pem.")

    with monkeypatch.context() as patch:
        patch.setattr(security, "cluster_channel", half_written)
        worker.silent = True
        patch.setattr(worker_client, "LEASE_SECONDS", 0.5)
        await rig.status(lambda status: "cert.pem" in status["workers"][0]["problem"])
    worker.silent = False
    await rig.state(worker, "ready")


async def test_status_answers_when_a_link_ends_while_its_worker_is_being_asked(rig, monkeypatch):
    async def describe(worker, *_):
        if freezes:
            worker.silent = True
            await asyncio.Event().wait()
        return worker.report

    freezes = False
    monkeypatch.setattr(FakeWorker, "Describe", describe)
    worker = await rig.worker("decode")
    await rig.gateway()
    monkeypatch.setattr(worker_client, "LEASE_SECONDS", 0.25)
    freezes = True
    assert (await asyncio.wait_for(rig.client.status(), 10))["workers"][0]["id"] == worker.id


async def test_a_request_that_breaks_workers_gets_to_break_only_a_few(rig):
    workers = [await rig.worker("decode") for _ in range(5)]
    await rig.gateway()
    for worker in workers:
        worker.fail["generate"] = "INTERNAL"
    error = await rig.refusal(**ASK)
    assert (error.code, "3 attempts" in error.details) == (StatusCode.UNAVAILABLE, True)
    assert sorted(len(worker.received("generate")) for worker in workers) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("deployments", "survives"), [("aaaa", True), ("aabb", True), ("abc", False), (["", "", ""], False)]
)
async def test_the_attention_groups_of_one_deployment_count_as_one_loss(rig, deployments, survives):
    doomed = [await rig.worker("decode", deployment=name) for name in deployments]
    survivor = await rig.worker("decode", deployment="z", requests=9)
    await rig.gateway()
    for worker in doomed:
        worker.stall_at = 0
    call = asyncio.create_task(rig.client.generate(**ASK) if survives else rig.refusal(**ASK))
    while doomed:  # each is still listed as ready when the request comes to it
        await until(lambda: any(worker.attempts for worker in doomed))
        (dying,) = [worker for worker in doomed if worker.attempts]
        doomed.remove(dying)
        await dying.die()
    if survives:
        answer = await call
        assert (list(answer.token_ids), answer.route.decode_worker) == (ANSWER, survivor.id)
    else:
        assert "after 3 attempts" in (await call).details


async def test_a_failed_transfer_counts_against_a_request_once_its_sender_has_died(rig):
    prefill, decode = await rig.pair(max_attempts=2)
    prefill.stall_at = 0
    call = asyncio.create_task(rig.refusal(**ASK))
    await until(lambda: decode.received("fetch"))
    decode.emit(next(iter(decode.attempts)), failed=pb.Failed(cause="CAUSE_TRANSFER"))
    await until(lambda: len(decode.received("fetch")) == 2)
    await prefill.die()
    assert "after 2 attempts" in (await call).details


async def test_a_workers_refusal_of_an_impossible_request_is_final(rig):
    prefill, decode = await rig.pair()
    prefill.fail["prefill"] = "INVALID"
    assert (await rig.refusal(**ASK)).code == StatusCode.INVALID_ARGUMENT
    assert len(decode.received("reserve")) == 1
    await rig.idle()


@pytest.mark.parametrize(("role", "empty"), [("prefill", "decode"), ("decode", "prefill")])
async def test_with_one_pool_empty_the_other_does_both_jobs(rig, role, empty):
    await rig.worker(role)
    await rig.gateway()
    assert list((await rig.client.generate(**ASK)).token_ids) == ANSWER
    assert (await rig.client.status())["notes"] == [
        f"The {empty} pool is empty, so {role} workers do both jobs."
    ]


async def test_without_workers_a_request_waits_and_then_is_unavailable(rig):
    await rig.gateway(worker_wait=0.1)
    error = await rig.refusal(**ASK)
    assert (error.code, "No worker has registered" in error.details) == (StatusCode.UNAVAILABLE, True)


async def test_a_waiting_request_is_served_by_the_worker_that_arrives(rig):
    await rig.gateway()
    call = asyncio.create_task(rig.client.generate(**ASK))
    await rig.status(lambda status: status["requests"] == 1)
    await rig.worker("decode")
    assert list((await call).token_ids) == ANSWER


async def test_overload_tries_the_whole_pool_and_then_refuses(rig):
    decodes = [await rig.worker("decode"), await rig.worker("decode", requests=9)]
    await rig.worker("prefill")
    await rig.gateway()
    decodes[0].fail["reserve"] = "OVERLOADED"
    assert (await rig.client.generate(**ASK)).route.decode_worker == decodes[1].id
    decodes[1].fail["reserve"] = "OVERLOADED"
    assert (await rig.refusal(**ASK)).code == StatusCode.RESOURCE_EXHAUSTED
    assert [len(worker.received("reserve")) for worker in decodes] == [2, 2]


async def test_a_stream_that_has_begun_waits_out_an_overload(rig):
    _, decode = await rig.pair()
    decode.stall_at = 4
    stream, deltas = await begun(rig, 4)
    decode.fail["reserve"] = "OVERLOADED"
    decode.give_back()
    await until(lambda: len(decode.received("reserve")) >= 3)
    decode.fail.clear()
    assert list((await finished(stream, deltas)).token_ids) == ANSWER


async def test_a_revoked_reservation_is_no_failure_and_its_request_waits_out_an_overload(rig):
    prefill, decode = await rig.pair(max_attempts=1)
    prefill.stall_at = 0
    call = asyncio.create_task(rig.client.generate(**ASK))
    for count in range(1, 4):
        await until(lambda: len(decode.received("fetch")) == count)  # noqa: B023
        decode.fail = {"reserve": "OVERLOADED"} if count == 3 else {}
        decode.give_back()
    await until(lambda: len(decode.received("reserve")) >= 6)
    decode.fail, prefill.stall_at = {}, None
    answer = await call
    assert (list(answer.token_ids), answer.route.transport) == (ANSWER, "fake")
    assert (await rig.client.status())["notes"] == []


async def test_a_request_whose_reservation_is_always_revoked_ends_up_on_one_worker(rig):
    prefill, decode = await rig.pair()
    prefill.stall_at = 0
    decode.fail = {"fetch": "MOVED"}
    answer = await rig.client.generate(**ASK)
    assert (list(answer.token_ids), answer.route.transport) == (ANSWER, "")
    assert len(decode.received("reserve")) == generation.REVOCATIONS_BEFORE_LOCAL


async def test_requests_that_reserve_in_turn_do_not_each_try_a_link_that_keeps_failing(rig):
    prefill, decode = await rig.pair()
    prefill.stall_at = 0
    decode.hold, decode.fail = {"reserve"}, {"fetch": "TRANSFER"}
    calls = [asyncio.create_task(rig.client.generate(**ASK)) for _ in range(6)]
    await until(lambda: len(decode.attempts) == 6)
    for _ in range(7):  # the first request comes back, as one failure opens no circuit
        decode.emit(attempt := next(iter(decode.attempts)), reserved=pb.Reserved())
        await until(lambda: attempt not in decode.attempts)
    assert [list((await call).token_ids) for call in calls] == [ANSWER] * 6
    assert len(decode.received("fetch")) == 2


async def test_requests_past_the_gateways_limit_are_refused(rig):
    _, decode = await rig.pair(max_concurrent_requests=1)
    decode.stall_at = 4
    stream, deltas = await begun(rig, 1)
    assert (await rig.refusal(**ASK)).code == StatusCode.RESOURCE_EXHAUSTED
    decode.stall_at = None
    await finished(stream, deltas)
    await rig.client.generate(**ASK)


async def test_a_client_that_stops_reading_is_dropped_and_slows_nobody(rig, monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_TOKENS", 500)
    worker = await rig.worker("decode", max_model_len=1 << 20)
    await rig.gateway()
    rig.step = 20
    stream, deltas = await begun(rig, 1, max_tokens=100_000, top_logprobs=20)
    await until(lambda: not worker.attempts)
    assert list((await rig.client.generate(**ASK)).token_ids) == ANSWER
    with pytest.raises(CallFailed, match="RESOURCE_EXHAUSTED: The client fell 500 tokens behind"):
        await finished(stream, deltas)


@pytest.mark.parametrize("outage", ["pause", "kill"])
async def test_known_workers_stay_in_use_while_redis_is_away(rig, outage):
    await rig.worker("decode")
    await rig.pair()
    getattr(rig.redis, outage)()
    assert (await rig.client.generate(**ASK | {"prompt": "a" * 200})).route.transport
    await rig.status(lambda status: any("Redis" in note for note in status["notes"]))
    assert (await rig.client.generate(**ASK)).route.transport
    rig.redis.kill()
    with pytest.raises(CallFailed, match="UNAVAILABLE: Redis"):
        await rig.client.status("r1")
    rig.redis.start()
    status = await rig.status(lambda status: not status["notes"])
    assert [worker["state"] for worker in status["workers"]] == ["ready"] * 3


async def test_unequal_workers_never_pair_and_status_says_why(rig):
    prefill = await rig.worker("prefill", traits={"rows": "fp8"})
    decode = await rig.worker("decode", traits={"rows": "bf16"})
    stranger = await rig.worker("decode", traits={"model": "another"})
    await rig.gateway()
    assert (await rig.client.generate(**ASK)).route.prefill_worker == decode.id
    assert prefill.commands == stranger.commands == []
    workers = {worker["id"]: worker for worker in (await rig.client.status())["workers"]}
    assert "rows is fp8 here and bf16 there" in workers[prefill.id]["problem"]
    assert workers[stranger.id]["state"] == "incompatible"


async def test_an_answer_is_not_finished_by_other_weights(rig):
    first = await rig.worker("decode")
    await rig.gateway(worker_wait=0.1)
    first.stall_at = 4
    stream, deltas = await begun(rig, 4)
    await rig.state(await rig.worker("decode", traits={"weights": "newer"}), "ready")
    await first.die()
    with pytest.raises(CallFailed, match="UNAVAILABLE"):
        await finished(stream, deltas)


async def test_a_wrong_cluster_secret_shows_in_status(rig):
    await rig.pair(cluster_secret="wrong")
    status = await rig.client.status()
    assert not status["serving"]
    assert "UNAUTHENTICATED: wrong cluster secret" in status["workers"][0]["problem"]


async def test_status_shows_who_holds_a_requests_pages(rig):
    _, decode = await rig.pair()
    decode.ledger.hold(7, "r1", "reserved", [4, 5])
    await decode.ledger.flush()
    holdings = (await rig.client.status("r1"))["holdings"]
    assert holdings == [{"worker_id": decode.id, "state": "reserved", "pages": 2}]


async def test_a_burst_is_shared_by_measured_speed_before_any_report_shows_it(rig):
    prefills = [await rig.worker("prefill", prefill_speed=speed) for speed in (1000, 3000)]
    decodes = [await rig.worker("decode", decode_speed=speed) for speed in (10, 40)]
    await rig.gateway()
    for worker in prefills:
        worker.hold = {"prefill"}
    calls = [asyncio.create_task(rig.client.generate(**ASK)) for _ in range(20)]
    await until(lambda: sum(len(worker.attempts) for worker in prefills) == 20)
    assert [len(worker.attempts) for worker in (*prefills, *decodes)] == [5, 15, 4, 16]
    for call in calls:
        call.cancel()


async def test_a_prompt_returns_to_the_workers_that_hold_it_unless_its_salt_differs(rig):
    busy = [await rig.worker(role, queued_tokens=100, requests=4) for role in ("prefill", "decode")]
    ask = ASK | {"prompt": "a" * 700}
    await rig.gateway()
    await rig.client.generate(**ask)
    busy[1].ledger.cached(busy[0].block_hashes)
    calm = [await rig.worker(role, requests=2) for role in ("prefill", "decode")]
    for worker in (*busy, *calm):
        await worker.ledger.flush()
        await rig.state(worker, "ready")

    for salt, workers in (("", busy), ("tenant", calm)):
        route = (await rig.client.generate(**ask, cache_salt=salt)).route
        assert [route.prefill_worker, route.decode_worker] == [worker.id for worker in workers]
    assert busy[1].received("reserve")[0].chain_root != calm[1].received("reserve")[0].chain_root


@pytest.mark.parametrize(
    ("prefills", "length", "streams", "stays"),
    [(0, 4000, 5, True), (0, 4000, 50, False), (0, 130, 5, False), (1, 4000, 5, False)],
    ids=["long", "swamped", "short", "handed off"],
)
async def test_a_history_stays_on_a_busier_worker_when_another_would_have_to_compute_it(
    rig, prefills, length, streams, stays
):
    speeds = {"prefill_speed": 1000, "decode_speed": 100}
    senders = [await rig.worker("prefill", **speeds) for _ in range(prefills)]
    busy = await rig.worker("decode", requests=streams, **speeds)
    await rig.gateway()
    ask = ASK | {"prompt": "a" * length}
    await rig.client.generate(**ask)
    busy.ledger.cached((senders or [busy])[0].block_hashes)
    await busy.ledger.flush()
    idle = await rig.worker("decode", **speeds)
    await rig.state(idle, "ready")
    assert (await rig.client.generate(**ask)).route.decode_worker == (busy if stays else idle).id


@pytest.mark.parametrize(
    ("prefix_caching", "fields", "shares"),
    [(True, {}, [0, 8]), (False, {}, [4, 4]), (True, {"prompt_logprobs": True}, [4, 4])],
    ids=["cached", "no prefix caching", "scored"],
)
@pytest.mark.parametrize("max_tokens", [1, 10])
async def test_a_burst_with_one_prompt_keeps_to_one_prefill_worker_only_if_that_saves_work(
    rig, prefix_caching, fields, shares, max_tokens
):
    prefills = [await rig.worker("prefill", prefix_caching=prefix_caching) for _ in range(2)]
    await rig.worker("decode", prefix_caching=prefix_caching)
    await rig.gateway()
    rig.redis.kill()
    for worker in prefills:
        worker.hold = {"prefill", "generate"}
    ask = {"prompt": "a" * 700, "max_tokens": max_tokens} | fields
    calls = [asyncio.create_task(rig.client.generate(**ask)) for _ in range(8)]
    await until(lambda: sum(len(worker.attempts) for worker in prefills) == 8)
    assert sorted(len(worker.attempts) for worker in prefills) == shares
    for call in calls:
        call.cancel()


async def test_routed_prompts_count_until_their_last_request_has_left(monkeypatch):
    monkeypatch.setattr(routed_prompts, "PUBLISH_SECONDS", 0.01)
    routed, hashes = routed_prompts.RoutedPrompts(), [b"a", b"ab", b"abc"]
    routed.add(1, routed_prompts.RoutedPrompt(hashes, hashes, 200))
    routed.add(2, routed_prompts.RoutedPrompt(hashes[:2], (), 5))
    assert (routed.queued_tokens, routed.num_shared_queued_tokens([b"a", b"ax"])) == (205, 64)
    for _ in range(2):
        routed.remove(1, computed=False)
    routed.remove(2, computed=True)
    assert (routed.queued_tokens, routed.num_matching_blocks(hashes)) == (0, 2)
    await until(lambda: not routed.num_matching_blocks(hashes))


async def test_a_drain_finishes_running_streams_and_refuses_new_ones(rig):
    _, decode = await rig.pair(drain_timeout=30)
    decode.stall_at = 4
    stream, deltas = await begun(rig, 4)
    rig.stop.set()
    await rig.status(lambda status: not status["serving"])
    assert (await rig.refusal(**ASK)).code == StatusCode.UNAVAILABLE
    decode.stall_at = None
    assert list((await finished(stream, deltas)).token_ids) == ANSWER
    await rig.running


async def test_a_stream_that_outlasts_the_drain_gets_an_error(rig):
    _, decode = await rig.pair(drain_timeout=0.05)
    decode.stall_at = 4
    stream, deltas = await begun(rig, 4)
    rig.stop.set()
    with pytest.raises(CallFailed, match="UNAVAILABLE: This gateway is stopping"):
        await finished(stream, deltas)
    await until(lambda: not decode.attempts)


async def test_tls_covers_both_public_ports(rig, tmp_path):
    ca, cert, key = make_certificates(tmp_path).values()
    await rig.pair(ssl_certfile=cert, ssl_keyfile=key, ca_file=ca)
    assert list((await rig.client.generate(**ASK)).token_ids) == ANSWER
    async with aiohttp.ClientSession() as http:
        trust = ssl.create_default_context(cafile=ca)
        assert (await http.get(f"{rig.url.replace('http', 'https')}/health", ssl=trust)).status == 200
        with pytest.raises(aiohttp.ClientError):
            await http.get(f"{rig.url}/health")


async def test_dropping_a_worker_as_its_connection_fails_logs_nothing(rig, caplog):
    record = WorkerRecord("gone", "decode", f"127.0.0.1:{free_port()}", 1, "here")
    for turns in [*range(15)] * 8:  # the drop meets every stage of the failure
        client = worker_client.WorkerClient(rig.worker_settings, record, lambda: None)
        task = asyncio.create_task(client.run())
        for _ in range(turns):
            time.sleep(0.002)
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    del client, task
    gc.collect()
    assert not [entry for entry in caplog.records if entry.exc_info]

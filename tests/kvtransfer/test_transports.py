"""One suite for every transport. NIXL runs over UCX's TCP on loopback."""

import importlib.util
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import wait

import psutil
import pytest
import torch

from latentserve.errors import TransferError
from latentserve.kvtransfer import cuda_ipc
from latentserve.kvtransfer.copier import Copier
from latentserve.kvtransfer.receiver import Receiver
from latentserve.kvtransfer.sender import Sender
from tests.fleet import wait_until
from tests.kvtransfer.pools import IDENTITY, PAGE_BYTES, Pair, pool, withdrawn

NEEDS_NIXL = pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ("nixl_cu12", "nixl_cu13"))), reason="needs the nixl extra"
)
ROUTES = [
    pytest.param(("tcp", "cpu"), id="tcp"),
    pytest.param(("nixl", "cpu"), id="nixl", marks=NEEDS_NIXL),
    pytest.param(("tcp", "cuda"), id="tcp-gpu", marks=pytest.mark.gpu),
    pytest.param(("cuda_ipc", "cuda"), id="cuda_ipc", marks=pytest.mark.gpu),
    pytest.param(("nixl", "cuda"), id="nixl-gpu", marks=[pytest.mark.gpu, NEEDS_NIXL]),
]
PLANES = len(PAGE_BYTES)


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp" if request.param[1] == "cpu" else "tcp,cuda_copy")
    return request.param


@pytest.fixture
def pair(route, monkeypatch):
    """Both ends in this process. A process cannot open its own IPC handle, so here it takes the address."""
    exports = []
    if route[0] == "cuda_ipc":
        call = cuda_ipc._Driver.call

        def call_within_a_process(driver, name, *arguments):
            if name == "cuIpcGetMemHandle":
                exports.append(arguments[1].value)
            if name == "cuIpcOpenMemHandle_v2":
                arguments[0]._obj.value = exports[0]
            elif name != "cuIpcCloseMemHandle":
                call(driver, name, *arguments)

        monkeypatch.setattr(cuda_ipc._Driver, "call", call_within_a_process)
    with Pair(*route, pages=420) as pair:
        yield pair


def test_pages_land_where_they_were_asked_for_and_nowhere_else(pair):
    shuffle = random.Random(0)
    sources, destinations = shuffle.sample(range(420), 410), shuffle.sample(range(420), 410)
    assert (
        pair.hand_off(2**64 - 1, sources, destinations).transport == pair.transport
    )  # a plane is over a block
    assert pair.untouched(set(range(420)) - set(destinations))
    assert pair.hand_off(2, []).bytes == 0


def test_layers_flow_as_they_are_published_and_not_before(pair):
    pages = list(range(100))
    offer, fetch = pair.start(1, pages, published=False)
    offer.publish(40, 1, None)
    wait_until(lambda: pair.arrived(pages[:40], planes=1))
    assert (pair.destination[1] == 0xFF).all() and pair.untouched(pages[40:])
    for plane in pair.source[1:]:
        plane[:100] += 1  # the later layers are written only now
    pair.source[0][40:100] += 1
    assert not fetch.result.done()
    event = torch.cuda.current_stream().record_event() if pair.source[0].is_cuda else None
    for page_count, plane_count in [(40, PLANES), *((100, count + 1) for count in range(PLANES))]:
        offer.publish(page_count, plane_count, event)
    assert fetch.result.result(30).bytes == withdrawn(offer)
    assert pair.arrived(pages)


def test_hundreds_of_open_hand_offs_share_one_socket_and_thread_each_way(pair):
    pair.hand_off(1000, [419])
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    started = [pair.start(page, [page], published=False) for page in range(400)]
    assert threading.active_count() <= threads
    assert psutil.Process().num_fds() <= descriptors
    for offer, fetch in reversed(started[-5:]):  # the last to come wait for none of the others
        offer.publish(1, PLANES, None)
        fetch.result.result(30)
    for offer, _ in started:
        offer.publish(1, PLANES, None)
    assert all(fetch.result.result(60).bytes == withdrawn(offer) for offer, fetch in started)
    assert pair.arrived(range(400))


def test_a_cancel_or_withdrawal_ends_only_its_own_hand_off(pair):
    cancelled, taken_back, kept = (pair.start(page, [page], published=False) for page in range(3))
    pair.hand_off(3, [3])
    cancelled[1].cancel()
    assert withdrawn(taken_back[0]) == 0
    for offer, _ in (cancelled, taken_back, kept):
        offer.publish(1, PLANES, None)
    kept[1].result.result(30)
    assert "cancelled" in str(cancelled[1].result.exception(30))
    assert "no longer on offer" in str(taken_back[1].result.exception(30))
    assert pair.untouched([0, 1]) and pair.arrived([2])
    for attempt, (offer, _) in [(1, taken_back), (2, kept)]:  # nor can an offer be fetched twice
        assert "no longer on offer" in str(
            pair.receiver.fetch(attempt, offer.ticket, [5]).result.exception(30)
        )


@pytest.mark.parametrize("copy", ["gather", "scatter"])
def test_pages_are_given_back_only_after_the_copy_that_touches_them(pair, monkeypatch, copy):
    inside, leave, real, given_back = threading.Event(), threading.Event(), getattr(Copier, copy), []

    def slow(*arguments):
        inside.set()
        leave.wait(30)
        return real(*arguments)

    monkeypatch.setattr(Copier, copy, slow)
    offer, fetch = pair.start(1, list(range(400)))
    assert inside.wait(30)
    if copy == "gather":
        offer.withdraw(given_back.append)
    else:
        fetch.result.add_done_callback(given_back.append)
        fetch.cancel()
    assert not given_back
    leave.set()
    assert isinstance(fetch.result.exception(30), TransferError)
    wait_until(lambda: given_back)
    pair.hand_off(2, [1, 2])


@pytest.mark.parametrize("change", ["bytes", "attempt", "page", "plane"])
def test_checksums_are_bound_to_the_bytes_the_attempt_the_page_and_the_plane(pair, monkeypatch, change):
    gather = Copier.gather

    def mistaken(copier, block, pages, staging):
        if change == "bytes":
            checksums = gather(copier, block, pages, staging)
            gather(copier, block, pages[::-1], staging)
            return checksums
        if change == "attempt":
            return gather(copier, block._replace(attempt=2), pages, staging)
        if change == "page":  # the same pool pages, from other places in an offer
            return gather(copier, block._replace(first_page=40), pages[[*range(40)] * 2], staging)
        return gather(copier, block._replace(first_plane=2), pages, staging)  # a plane of the same size

    offer, fetch = pair.start(1, list(range(40)), published=False)
    with monkeypatch.context() as patch:
        patch.setattr(Copier, "gather", mistaken)
        offer.publish(40, 1, None)
        assert "checksum" in str(fetch.result.exception(30))
    pair.hand_off(3, list(range(40)))


@pytest.mark.parametrize("route", ROUTES[2:], indirect=True)
def test_pages_are_not_read_before_a_busy_gpu_has_written_them(pair):
    offer, fetch = pair.start(1, list(range(60)), published=False)
    for end in (30, 60):
        for count, plane in enumerate(pair.source, 1):
            torch.cuda._sleep(20_000_000)
            plane[end - 30 : end] += 1
            offer.publish(end, count, torch.cuda.current_stream().record_event())
    fetch.result.result(30)
    assert pair.arrived(range(60))


def offer_from_another_process(transport, device, pipe):
    sender = Sender(pool(50, device, seed=1), host="127.0.0.1", port=0, transport=transport, **IDENTITY)
    offers = [sender.offer(attempt, range(50), f"127.0.0.1:{sender.port}") for attempt in range(3)]
    for offer in offers[:2]:
        offer.publish(50, PLANES, None)
    pipe.send([offer.ticket for offer in offers])
    pipe.recv()


def test_another_process_is_fetched_from_and_let_go_when_it_freezes_or_dies(route):
    transport, device = route
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=offer_from_another_process, args=(*route, theirs), daemon=True)
    process.start()
    theirs.close()
    planes = pool(50, device)
    receiver = Receiver(planes, transport=transport, **IDENTITY)
    try:
        tickets = ours.recv()
        assert receiver.fetch(0, tickets[0], range(50)).result.result(30).transport == transport
        assert all(map(torch.equal, planes, pool(50, device, seed=1)))

        os.kill(process.pid, signal.SIGSTOP)
        assert "silent" in str(receiver.fetch(2, tickets[2], range(50)).result.exception(15))
        os.kill(process.pid, signal.SIGCONT)
        assert receiver.fetch(1, tickets[1], range(50)).result.result(30).transport == transport

        process.kill()
        process.join()
        failed, _ = wait([receiver.fetch(2, tickets[2], range(50)).result], 15)
        assert isinstance(failed.pop().exception(), TransferError)
        wait_until(lambda: not any(thread.name == "pages-receive" for thread in threading.enumerate()))
        assert all(map(torch.equal, planes, pool(50, device, seed=1)))  # and the device still works
    finally:
        process.kill()
        receiver.close()


@pytest.mark.gpu
def test_a_buffer_that_cannot_be_opened_falls_back_to_tcp():
    with Pair("auto", "cuda") as pair:  # a process cannot open its own handle
        assert pair.hand_off(1, [1, 2]).transport == "tcp"


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_a_peer_that_has_only_tcp_gets_tcp(route, side):
    with Pair(*route, **{side: {"transport": "tcp"}}) as pair:
        assert pair.hand_off(1, [1, 2]).transport == "tcp"

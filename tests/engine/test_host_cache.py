"""The prefix cache's host tier: its books on the fake device, and its copies on real tensors."""

import random
from contextlib import nullcontext
from queue import SimpleQueue

import pytest
import torch

from latentserve.config.settings import WorkerSettings
from latentserve.engine import events
from latentserve.engine.kv_cache import host_memory
from latentserve.engine.kv_cache.offloading import Direction, HostCopy
from latentserve.engine.kv_cache.pool import Pool
from latentserve.engine.limits import Limits
from latentserve.engine.scheduler.admission import CacheCounts
from latentserve.engine.scheduler.sequence import Mode
from latentserve.errors import ConfigError
from latentserve.models.interface import Plane
from tests.engine.fake import expected_output
from tests.engine.worker import EVERY_KIND, Worker, request

FIRST = request(400)
FULL, _, WINDOW, STATE = EVERY_KIND
PLANES = [Plane("a", 656, FULL), Plane("w", 96, WINDOW), Plane("b", 128, FULL), Plane("s", 32, STATE)]
SIZES = dict(pages=20, max_model_len=64, max_num_seqs=2, max_num_batched_tokens=64)


def serve(worker, *requests):
    for wanted in requests:
        worker.add(attempt := 100 + len(worker.output), wanted)
        worker.run()
        assert worker.output[attempt] == expected_output(wanted)
    return worker.admitted()[attempt].num_cached_tokens


def after_eviction(**limits):
    """A worker that has FIRST's six blocks on the host only."""
    worker = Worker(**dict(pages=10, offload_pages=40) | limits)
    serve(worker, FIRST, request(450, start=1), request(450, start=2))
    return worker


def listed(worker):
    hashes = set()
    for event in worker.said(events.CacheChanged):
        hashes = (hashes | set(event.cached)) - set(event.evicted)
    return hashes


def hold_back(worker, direction):
    worker.copy_ends = lambda copy: copy.direction is not direction


def steps(worker, count=10):
    for _ in range(count):
        worker.step()


def finish(worker):
    hold_back(worker, None)
    worker.run()


@pytest.mark.parametrize("specs", [EVERY_KIND[:1], EVERY_KIND], ids=["one group", "every kind"])
@pytest.mark.parametrize("seed", range(6))
def test_returning_prompts_get_their_own_rows_through_late_copies_cancels_and_resets(seed, specs):
    rng = random.Random(seed)
    worker = Worker(
        lambda copy: rng.random() < 0.2,
        cache_specs=specs,
        pages=rng.choice([8, 12]),
        offload_pages=rng.choice([12, 60]),
        max_num_seqs=3,
        drafts=seed % 3,
        swap_pages=rng.choice([0, 50]),
    )
    requests, cancelled = [], set()
    for attempt in range(40):
        requests.append(request(rng.choice([128, 256, 300]), rng.choice([1, 5, 70]), rng.randrange(6)))
        worker.add(attempt, requests[-1])
        steps(worker, rng.choice([1, 3, 40]))
        if rng.random() < 0.2:
            cancelled.add(victim := max(0, attempt - rng.randrange(3)))
            worker.scheduler.end(victim)
        if rng.random() < 0.04:
            worker.kv_cache.reset_prefix_cache()
    worker.run()
    for attempt, wanted in enumerate(requests):
        output = worker.output[attempt]
        assert output == expected_output(wanted)[: len(output) if attempt in cancelled else None]
    assert worker.scheduler.cache_counts.host_hit_tokens and worker.holds_nothing()
    assert listed(worker) == {*worker.pages.on_host, *worker.pages.prefix_cache.page_of}


def test_an_evicted_prompt_comes_back_and_is_counted_by_tier():
    worker = after_eviction(max_queue=0)
    assert len(listed(worker)) == 6 + 7 + 7
    assert [serve(worker, FIRST), serve(worker, FIRST)] == [384, 384]
    assert worker.computed == 1300 + 2 * 16
    assert worker.scheduler.cache_counts == CacheCounts(2100, device_hit_tokens=384, host_hit_tokens=384)


def test_blocks_that_only_change_tier_are_not_listed_again():
    worker = after_eviction()
    num_changes = len(worker.said(events.CacheChanged))
    serve(worker, FIRST)
    assert worker.scheduler.cache_counts.host_hit_tokens == 384
    assert len(worker.said(events.CacheChanged)) == num_changes


@pytest.mark.parametrize("direction", Direction)
def test_a_stream_goes_on_while_another_request_waits_for_its_copies(direction):
    worker = after_eviction()
    worker.add(0, request(10, 40))
    worker.step()
    hold_back(worker, direction)
    worker.add(1, FIRST)
    steps(worker, 30)
    assert (len(worker.output[0]), worker.output[1]) == (30, [])
    finish(worker)
    assert worker.output[1] == expected_output(FIRST)


def test_requests_share_one_load_which_outlives_the_one_that_began_it():
    worker = after_eviction()
    hold_back(worker, Direction.LOAD)
    worker.add(0, FIRST)
    steps(worker)
    worker.scheduler.end(0)
    steps(worker)
    assert worker.pages.num_in_use == 6
    worker.add(1, FIRST)
    steps(worker)
    assert sum(len(copy.pages) for copy in worker.copies) == 6 and not worker.output[1]
    finish(worker)
    assert worker.output[1] == expected_output(FIRST) and worker.admitted()[1].num_cached_tokens == 384


def test_a_hand_off_is_not_sent_what_the_host_holds_and_decodes_only_once_that_is_back():
    worker = after_eviction()
    hold_back(worker, Direction.LOAD)
    worker.add(0, FIRST, Mode.IMPORT)
    steps(worker)
    assert worker.admitted()[0].num_held == (6,)
    worker.commit(worker.admitted()[0], FIRST)
    steps(worker)
    assert len(worker.output[0]) == 1
    finish(worker)
    assert worker.output[0] == expected_output(FIRST)


def test_a_reset_forgets_the_host_tier_and_what_is_on_its_way_there():
    worker = after_eviction()
    hold_back(worker, Direction.STORE)
    worker.add(0, request(450, start=3))
    steps(worker)
    assert worker.copies
    worker.scheduler.end(0)
    worker.kv_cache.reset_prefix_cache()
    finish(worker)
    assert (listed(worker), worker.pages.num_free, worker.pages.num_on_host) == (set(), 10, 0)
    assert serve(worker, FIRST) == 0


def test_the_window_that_a_prompt_resumes_from_comes_back_too():
    worker = Worker(cache_specs=EVERY_KIND, pages=10, offload_pages=640, max_num_seqs=1)
    serve(worker, FIRST, *(request(300, start=start) for start in range(1, 9)))
    hold_back(worker, Direction.LOAD)
    worker.add(0, FIRST)
    steps(worker)
    assert {copy.group for copy in worker.copies} == {0, 1, 2}
    finish(worker)
    assert worker.output[0] == expected_output(FIRST) and worker.admitted()[0].num_cached_tokens == 384


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_copies_bring_back_every_byte_of_their_pages_and_touch_no_other(device, monkeypatch):
    monkeypatch.setattr(host_memory, "STAGING_BYTES", 2000)
    monkeypatch.setattr(host_memory, "SLAB_BYTES", 3000)
    limits = Limits(**SIZES, offload_pages=8, cache_specs=(FULL, WINDOW, STATE))
    pool = Pool(PLANES, limits, torch.empty(0, device=device).device)
    wanted = [plane.random_().clone() for plane in pool.planes]
    memory, ended = host_memory.CopyThread(host_memory.HostMemory(pool, limits).copy), SimpleQueue()
    sources, destinations, host_pages = [9, 0, 4, 5, 2], [1, 19, 3, 8, 7], [7, 2, 3, 0, 5]
    for direction, pages in ((Direction.STORE, sources), (Direction.LOAD, destinations)):
        for group in (0, 1):
            memory.start(HostCopy(direction, group, pages[: 5 - group], host_pages[: 5 - group]), ended.put)
        assert [ended.get(timeout=30) for _ in range(2)] == [None, None]
    for plane, count in zip(wanted, [5, 4, 5, 0], strict=True):
        plane[destinations[:count]] = plane[sources[:count]]
    assert all(map(torch.equal, pool.planes, wanted))


def test_a_stage_without_a_groups_layers_has_none_of_its_pages_to_share():
    limits = Limits(**SIZES, cache_specs=(FULL, WINDOW, STATE))
    pool = Pool([Plane("w", 96, WINDOW)], limits, torch.device("cpu"))
    wanted = pool.planes[0].random_().clone()
    pool.broadcast([(0, 3)], ranks=None)
    assert torch.equal(pool.planes[0], wanted)


def test_the_size_counts_windows_and_must_hold_a_page():
    limits = Limits(**SIZES, cache_specs=(FULL, WINDOW, STATE))
    size = 64 * (656 + 128) + (4 + 2) * 2 * 96
    fitted = [host_memory.fit_offload_pages(each / 2**30, PLANES, limits) for each in (0, size - 1, size)]
    assert fitted == [0, 63, 64]
    with pytest.raises(ConfigError, match="too small"):
        host_memory.fit_offload_pages(1e-9, PLANES, limits)


@pytest.mark.parametrize(
    ("settings", "ranks_on_host", "refusal"),
    [
        ({"kv_offloading_size": 1.1}, 1, "pins 1.1 GiB on this host. That is more than its 1 GiB"),
        ({"kv_offloading_size": 0.5, "data_parallel_size": 16}, 8, "pins 4 GiB on this host, as each"),
        ({"kv_offloading_size": 0.5, "data_parallel_size": 4, "tensor_parallel_size": 4}, 8, None),
        ({"kv_offloading_size": 2, "pipeline_parallel_size": 2, "tensor_parallel_size": 8}, 8, None),
        ({"kv_offloading_size": 2, "pipeline_parallel_size": 2, "tensor_parallel_size": 4}, 8, "pins 2 GiB"),
        ({"kv_offloading_size": 0.5, "enable_prefix_caching": False}, 1, "--enable-prefix-caching"),
    ],
)
def test_all_the_ranks_on_a_host_must_fit_in_its_container(
    settings, ranks_on_host, refusal, tmp_path, monkeypatch
):
    monkeypatch.setattr(host_memory, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text(f"{1 << 30}\n")
    with pytest.raises(ConfigError, match=refusal) if refusal else nullcontext():
        host_memory.check_offloading(WorkerSettings(model="any", **settings), ranks_on_host)


def test_memory_that_cannot_be_had_is_refused_by_its_flag(monkeypatch):
    monkeypatch.setattr(host_memory, "SLAB_BYTES", 1 << 60)
    limits = Limits(**SIZES, offload_pages=1 << 50, cache_specs=(FULL, WINDOW, STATE))
    with pytest.raises(ConfigError, match="Lower --kv-offloading-size"):
        host_memory.HostMemory(Pool(PLANES, limits, torch.device("cpu")), limits)


def test_loads_pass_the_stores_that_wait_and_each_kind_keeps_its_order():
    begun, may_end = SimpleQueue(), SimpleQueue()

    def make_copy(copy):
        begun.put(copy.pages[0])
        may_end.get(timeout=30)

    thread = host_memory.CopyThread(make_copy)
    thread.start(HostCopy(Direction.STORE, 0, [0], [0]), lambda error: None)
    order = [begun.get(timeout=30)]
    for page, direction in enumerate([Direction.STORE, Direction.LOAD] * 2, 1):
        thread.start(HostCopy(direction, 0, [page], [page]), lambda error: None)
    for _ in range(5):
        may_end.put(None)
    assert order + [begun.get(timeout=30) for _ in range(4)] == [0, 2, 4, 1, 3]

"""A cache group with a second tier: the blocks that it evicts move to host memory, and come back on a hit.

A block is in one tier at a time, so the two act as one LRU cache. This module only keeps the books.
`host_memory.py` makes the copies, which may end at any later time.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from latentserve.core.cache_spec import CacheSpec, Retention
from latentserve.engine.kv_cache.group import ON_HOST, CacheGroup

COPY_PAGES = 32
"""Most pages in a copy, so that a long prefix reaches the other ranks over several steps."""

RESERVE_SHARE = {Retention.EVERYTHING: 1 / 8, Retention.WINDOW: 1 / 2}
"""Of a group's pages, what is emptied ahead of need. Windows take theirs a whole chunk at a time."""


class Direction(Enum):
    STORE = auto()  # to the host
    LOAD = auto()


@dataclass(eq=False)
class HostCopy:
    direction: Direction
    group: int
    pages: list[int]
    host_pages: list[int]
    has_ended: bool = False


class OffloadingGroup(CacheGroup):
    """A page that is being copied, either way, is in the prefix cache and is not given out as blank."""

    def __init__(
        self, spec: CacheSpec, num_pages: int, num_swap_pages: int, index: int, num_offload_pages: int
    ) -> None:
        super().__init__(spec, num_pages, num_swap_pages)
        self.on_host: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self.free_offload_pages = list(reversed(range(num_offload_pages)))
        self.loading: dict[int, HostCopy] = {}  # by page. The copy holds a reference to each
        self._index = index
        self._reserve = min(int(num_pages * RESERVE_SHARE[spec.retention]), num_offload_pages // 2)
        self._storing: set[int] = set()
        self._leaving: set[int] = set()  # those of `_storing` that have no reader
        self._unwanted: set[int] = set()  # evictable, and not worth a copy
        self._new_copies: list[HostCopy] = []

    @property
    def is_copying(self) -> bool:
        return bool(self._storing or self.loading)

    @property
    def num_cached(self) -> int:
        return super().num_cached + len(self._leaving)

    @property
    def num_on_host(self) -> int:
        return len(self.on_host)

    def is_on_device(self, hit: int) -> bool:
        return hit != ON_HOST and hit not in self.loading

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        pages = []
        for block_hash in hashes:
            if block_hash in self.on_host:
                pages.append(ON_HOST)
            elif block_hash in self.prefix_cache.page_of:
                pages.append(self.prefix_cache.page_of[block_hash])
            else:
                break
        return pages

    def insert(self, page: int, block_hash: bytes) -> None:
        super().insert(page, block_hash)
        if block_hash in self.on_host:
            self.free_offload_pages.append(self.on_host.pop(block_hash))

    def can_take(self, count: int, hits: Sequence[int] = ()) -> bool:
        return super().can_take(count + len(self._leaving), hits)

    def will_have_room(self, count: int, hits: Sequence[int]) -> bool:
        return super().can_take(count + sum(page == ON_HOST or page in self._leaving for page in hits), hits)

    def make_room(self, count: int, headroom: int, hits: Sequence[int], hashes: Sequence[bytes]) -> bool:
        """Whether `count` blank pages and those for `hits` can be taken without losing a block.

        If not, copies are under way that will make it so.
        """
        count += sum(page == ON_HOST or page in self._unwanted for page in hits)
        if count <= self._num_blank:
            return True
        for page, block_hash in zip(reversed(hits), reversed(hashes), strict=True):  # these go last
            if page == ON_HOST:
                self.on_host.move_to_end(block_hash)
            elif page in self.prefix_cache.evictable and page not in self._unwanted:
                self.prefix_cache.evictable.move_to_end(page)
        self._store_until(count + headroom)
        return False

    @property
    def _num_blank(self) -> int:
        return self.num_free + len(self._unwanted)

    def _store_until(self, num_blank: int) -> None:
        count = min(
            num_blank - self._num_blank - len(self._leaving), len(self.free_offload_pages) + len(self.on_host)
        )
        wanted = (page for page in self.prefix_cache.evictable if page not in self._unwanted)
        pages = list(islice(wanted, max(0, count)))
        for page in pages:
            del self.prefix_cache.evictable[page]
        self._storing.update(pages)
        self._leaving.update(pages)
        self._add_copies(Direction.STORE, pages, [self._take_offload_page() for _ in pages])

    def _take_offload_page(self) -> int:
        if self.free_offload_pages:
            return self.free_offload_pages.pop()
        block_hash, host_page = self.on_host.popitem(last=False)
        self.prefix_cache.changed.add(block_hash)
        return host_page

    def _add_copies(self, direction: Direction, pages: list[int], host_pages: list[int]) -> list[HostCopy]:
        parts = (slice(first, first + COPY_PAGES) for first in range(0, len(pages), COPY_PAGES))
        copies = [HostCopy(direction, self._index, pages[part], host_pages[part]) for part in parts]
        self._new_copies += copies
        return copies

    def hold(self, hits: Sequence[int], hashes: Sequence[bytes]) -> list[int]:
        self.retain([page for page in hits if page != ON_HOST])
        pairs = zip(hits, hashes, strict=True)
        loading = iter(self._load([block_hash for page, block_hash in pairs if page == ON_HOST]))
        return [next(loading) if page == ON_HOST else page for page in hits]

    def _load(self, hashes: list[bytes]) -> list[int]:
        pages = [self.take() for _ in hashes]
        self.retain(pages)
        self.prefix_cache.move_in(pages, hashes)
        host_pages = [self.on_host.pop(block_hash) for block_hash in hashes]
        for copy in self._add_copies(Direction.LOAD, pages, host_pages):
            self.loading |= dict.fromkeys(copy.pages, copy)
        return pages

    def retain(self, hits: Sequence[int]) -> None:
        super().retain(hits)
        self._leaving.difference_update(hits)
        self._unwanted.difference_update(hits)

    def take(self) -> int:
        """A running request does not wait: once the reserve is spent, a block is lost."""
        page = super().take()
        self._unwanted.discard(page)
        return page

    def _on_unreferenced(self, page: int) -> None:
        if page in self._storing:
            self._leaving.add(page)
        else:
            super()._on_unreferenced(page)

    def evict_first(self, page: int) -> None:
        super().evict_first(page)
        if page in self.prefix_cache.evictable:
            self._unwanted.add(page)

    def take_copies(self) -> list[HostCopy]:
        """The copies to start, with those that refill the reserve once a quarter of it is spent."""
        if self._num_blank + len(self._leaving) < self._reserve - self._reserve // 4:
            self._store_until(self._reserve)
        copies, self._new_copies = self._new_copies, []
        return copies

    def end_copy(self, copy: HostCopy) -> None:
        copy.has_ended = True
        if copy.direction is Direction.STORE:
            for page, host_page in zip(copy.pages, copy.host_pages, strict=True):
                self._end_store(page, host_page)
            return
        for page in copy.pages:
            del self.loading[page]
        self.release(copy.pages)
        self.free_offload_pages += copy.host_pages

    def _end_store(self, page: int, host_page: int) -> None:
        """The copy is dropped if the page has found a reader meanwhile, or the cache was reset."""
        self._storing.remove(page)
        if page in self._leaving and page in self.prefix_cache.hash_of:
            self.on_host[self.prefix_cache.move_out(page)] = host_page
        else:
            self.free_offload_pages.append(host_page)
        if page in self._leaving:
            self._leaving.remove(page)
            self.allocator.free_pages.append(page)

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self._unwanted.clear()
        self.prefix_cache.changed.update(self.on_host)
        self.free_offload_pages += self.on_host.values()
        self.on_host.clear()

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """A block on the host counts as cached."""
        added, evicted = super().take_changes()
        added += (block_hash for block_hash in evicted if block_hash in self.on_host)
        return added, [block_hash for block_hash in evicted if block_hash not in self.on_host]

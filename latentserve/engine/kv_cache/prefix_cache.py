"""Which page holds which block, by hash, and which of them to evict next."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PrefixCache:
    """A cached page never changes. It can be evicted while no request refers to it."""

    def __init__(self) -> None:
        self.page_of: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self.changed: set[bytes] = set()

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest leading run of `hashes`."""
        pages = []
        for block_hash in hashes:
            if block_hash not in self.page_of:
                break
            pages.append(self.page_of[block_hash])
        return pages

    def insert(self, page: int, block_hash: bytes) -> None:
        """Add a full, verified page. If another page holds the block, this one stays private."""
        if block_hash not in self.page_of:
            self.page_of[block_hash] = page
            self.hash_of[page] = block_hash
            self.changed.add(block_hash)

    def evict(self) -> int:
        page, _ = self.evictable.popitem(last=False)
        self.changed.add(self.move_out(page))
        return page

    def move_in(self, pages: Sequence[int], hashes: Sequence[bytes]) -> None:
        """Blocks from another tier. The worker had them before, so they are no change."""
        self.page_of.update(zip(hashes, pages, strict=True))
        self.hash_of.update(zip(pages, hashes, strict=True))

    def move_out(self, page: int) -> bytes:
        """Likewise, a block that goes to another tier."""
        block_hash = self.hash_of.pop(page)
        del self.page_of[block_hash]
        return block_hash

    def clear(self) -> list[int]:
        """Forget every block. Returns the pages that nothing refers to any more."""
        pages = list(self.evictable)
        self.changed.update(self.page_of)
        self.page_of.clear()
        self.hash_of.clear()
        self.evictable.clear()
        return pages

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes added and the hashes evicted since the last call."""
        changed, self.changed = self.changed, set()
        added = [block_hash for block_hash in changed if block_hash in self.page_of]
        return added, list(changed.difference(added))

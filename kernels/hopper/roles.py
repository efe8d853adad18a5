"""What the Gluon kernels share: three warpgroups, of which one fetches for the other two.

The fetcher sets the barriers up, and has four warps even where one would do. racecheck reports a race in
Triton's own code if a warp has no role, or if any warps meet before the roles are given out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def meet() -> None:
    """Every role calls this once, the fetcher when the barriers are ready."""
    gl.inline_asm_elementwise("barrier.sync 15, 384; mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)

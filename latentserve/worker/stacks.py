"""Reading another thread's stack while it runs."""

import gc
import sys
import threading
import traceback

_PAUSING_GC = threading.Lock()


def calls_of(thread: threading.Thread) -> list[tuple[str, int]]:
    """Its functions and lines, innermost first."""
    # Python 3.11 may collect garbage while it makes a frame object. A finalizer then lets the other
    # thread pop that frame, and the process crashes.
    with _PAUSING_GC:
        enabled = gc.isenabled()
        gc.disable()
        try:
            top = sys._current_frames().get(thread.ident or 0)
            return [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(top)] if top else []
        finally:
            if enabled:
                gc.enable()

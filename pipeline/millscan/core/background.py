"""A background thread whose lifetime is tied to a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_background_thread(target: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `target` in a daemon thread during the `with` block, and join the thread on exit.

    Args:
        target: Receives a stop event, which is set when the block exits. It must then return,
            because the join has no timeout.
    """
    stop_event = threading.Event()
    thread = threading.Thread(target=target, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()

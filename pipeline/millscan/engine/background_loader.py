"""Loading of networks in a background thread, so that frame processing continues meanwhile."""

import threading
from collections.abc import Callable


class BackgroundLoader:
    """A daemon thread that starts on construction, and calls `load` once.

    Attributes:
        error_message: The message of the exception that `load` raised, or None.
    """

    def __init__(self, load: Callable[[], object]) -> None:
        self.error_message: str | None = None
        self._thread = threading.Thread(target=self._run_load, args=(load,), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        """Whether loading has ended, successfully or with an `error_message`."""
        return not self._thread.is_alive()

    def _run_load(self, load: Callable[[], object]) -> None:
        """Call `load`, and store any exception's text in `error_message` instead of raising it."""
        try:
            load()
        except Exception as error:  # inference runtimes raise their own exception types
            self.error_message = str(error) or type(error).__name__

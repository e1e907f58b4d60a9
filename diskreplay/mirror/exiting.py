"""What lets a push run as its process ends."""

import multiprocessing
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack

_WAITER = "diskreplay-exit"


def at_exit(action: Callable[[], None]) -> Callable[[], None]:
    """Run `action`, once or twice, after the process's own threads. Returns a way to call it off.

    It comes before the cleaning up of older objects, such as a client or a `TemporaryDirectory`.
    """

    def after_threads() -> None:
        for thread in threading.enumerate():
            if not thread.daemon and thread.name != _WAITER:
                thread.join()
        action()

    def in_child() -> None:
        """A `multiprocessing.Process` may skip `atexit`, and calls this while its threads run."""
        if threading.main_thread().is_alive():
            threading.Thread(target=after_threads, name=_WAITER, daemon=False).start()
        else:
            action()

    hooks = ExitStack()
    hooks.callback(weakref.finalize(action, action).detach)
    if multiprocessing.parent_process():
        from multiprocessing.util import Finalize  # Importing it adds an exit handler.

        hooks.callback(Finalize(None, in_child, exitpriority=0).cancel)
    return hooks.close

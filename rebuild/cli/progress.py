"""Shows on a terminal that long work is going on."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rebuild.errors import printable

_QUIET_SECONDS = 0.7


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """A spinner on stderr, and a function that changes its text. Quick work never pays for loading rich."""
    texts, done = [doing], threading.Event()

    def spin() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            while not done.is_set():
                status.update(Text(printable(texts[-1])))
                done.wait(0.1)

    spinner = threading.Thread(target=spin, daemon=True)
    if sys.stderr.isatty():
        spinner.start()
    try:
        yield texts.append
    finally:
        done.set()
        if spinner.ident:
            spinner.join()

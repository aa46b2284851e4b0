"""Keeping log files small, whatever a user's model prints."""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

MOST_BYTES = 8 * 2**20
_PERIOD_SECONDS = 0.5


@functools.cache
def limit(*paths: str | Path) -> None:
    """From now on, empty each file that outgrows the limit. Its writers must have opened it for appending.

    Ray rotates a worker's log only if the node was started so, and a thread needs nothing of the node.
    """

    def watch() -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            for path in map(Path, paths):
                with contextlib.suppress(OSError):
                    if path.stat().st_size > MOST_BYTES:
                        os.truncate(path, 0)
                        with path.open("a") as file:
                            file.write(f"Earlier output was dropped, as it exceeded {MOST_BYTES >> 20} MiB.\n")

    threading.Thread(target=watch, daemon=True).start()

"""Where the cores' time goes while a command runs on a local cluster. It needs py-spy."""

import contextlib
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

# A worker's stack belongs to the first part that matches it.
_PARTS = {
    "loading": r"/images/|/artifacts\.py|;_load |;_fuse |importlib|/corpus\.py",
    "judging": r"/judge\.py|/checks\.py|/score\.py|/summary\.py|/pictures\.py",
    "model": r"torch/nn/|torch/autograd/|/patching\.py|/lanes\.py",
    "search": r"/tasks/",
    "engine": r"",
}
PARTS = ("model", "search", "judging", "loading", "engine", "command", "idle")


def children_seconds() -> float:
    """The CPU time of the commands that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_seconds(daemon: psutil.Process) -> Counter[int]:
    """By process id, for the cluster that `daemon` runs."""
    used: Counter[int] = Counter()
    for process in [daemon, *daemon.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


@contextlib.contextmanager
def peak_memory(daemon: psutil.Process) -> Iterator[list[int]]:
    """Yields a list whose one entry becomes the most memory that any of the cluster's processes held."""
    processes, peak, over = daemon.children(recursive=True), [0], threading.Event()

    def watch() -> None:
        while not over.wait(0.25):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    over.set()


def stacks(workers: Collection[int], run: Callable[[], object]) -> Counter[str]:
    """How often each stack was seen running in these processes during `run`."""
    record = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "--full-filenames", "-f", "raw"]
    seen: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        spies = [
            subprocess.Popen([*record, "-p", str(pid), "-o", f"{folder}/{pid}"], stdout=subprocess.DEVNULL)
            for pid in workers
        ]
        run()
        for spy in spies:
            spy.send_signal(signal.SIGINT)
            spy.wait()
        for line in (line for file in Path(folder).iterdir() for line in file.read_text().splitlines()):
            stack, _, count = line.rpartition(" ")
            if "main_loop" not in stack.rpartition(";")[2]:  # It wakes often, and then mostly waits for a core.
                seen[stack] += int(count)
    return seen


def shares(
    available: float, command: float, used: Counter[int], workers: Collection[int], seen: Counter[str]
) -> dict[str, float]:
    """Each part's share of the `available` CPU seconds. The workers' seconds are divided as their stacks were."""
    working = sum(used[pid] for pid in workers)
    seconds = Counter(command=command, engine=used.total() - working, idle=available - command - used.total())
    for stack, count in seen.items():
        part = next(part for part, pattern in _PARTS.items() if re.search(pattern, stack))
        seconds[part] += working * count / seen.total()
    return {part: max(0, seconds[part]) / available for part in PARTS}

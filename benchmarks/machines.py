"""Machines made of Linux namespaces, on a bridge that has no route out. It needs root, iproute2 and nftables.

Each has its own address, host name, processes, `/tmp` and home. The rest of the file system is read-only to it.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil

LIFETIME = 3600
"""Seconds after which a machine ends by itself."""

_NETWORK = "10.77.0"
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]


def isolate(environment: dict[str, str]) -> None:
    """Start this script again with a network and process ids of its own. When it ends, so does all that it started."""
    if os.environ.get("MACHINES_ISOLATED") != "yes" or os.getpid() != 1:
        command = [*_UNSHARE, sys.executable, *sys.argv]
        os.execvpe(command[0], command, {**environment, "MACHINES_ISOLATED": "yes"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The first process ignores what it does not handle.


def until[T](condition: Callable[[], T], what: str, seconds: float = 300) -> T:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.5)
    return found


def _shell(*lines: str) -> list[str]:
    return ["bash", "-ec", "\n".join(lines)]


class Network:
    def __init__(self, folder: Path, names: Sequence[str], programs: Iterable[Path]) -> None:
        """`programs` are folders that every machine must see, even if they lie in `/tmp`."""
        self.folder, self.machines = folder, list[Machine]()
        self.addresses = {name: f"{_NETWORK}.{number}" for number, name in enumerate(names, 2)}
        self.programs = sorted({path for path in programs if path.is_relative_to("/tmp")})
        known = {"localhost": "127.0.0.1", **self.addresses}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in known.items()))
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        setting_up = _shell(
            *(f"mount --bind {folder / name} /etc/{name}" for name in ("hosts", "nsswitch.conf")),
            "ip link set lo up",
            "ip link add bridge0 type bridge",
            f"ip address add {_NETWORK}.1/24 dev bridge0",
            "ip link set bridge0 up",
        )
        subprocess.run(setting_up, check=True)

    def close(self) -> None:
        for machine in self.machines:
            machine.power_off()


class Machine:
    def __init__(self, network: Network, name: str) -> None:
        self.name, self.address, self.disk = name, network.addresses[name], network.folder / name
        """`disk` is where its `/tmp` is seen from outside."""
        self.variables: dict[str, str] = {}
        self._logs = network.folder
        (self.disk / "home").mkdir(parents=True)
        self.disk.chmod(0o1777)
        inside = [
            (shlex.quote(str(each)), shlex.quote(str(self.disk / each.relative_to("/tmp"))))
            for each in network.programs
        ]
        boot = _shell(
            f"hostname {name}",
            *(f"mkdir -p {target}; mount --bind -o ro {source} {target}" for source, target in inside),
            f"mount --rbind {self.disk} /tmp",
            "mount -t tmpfs none /dev/shm",
            "mount -o remount,bind,ro /",
            "echo booted",
            f"sleep {LIFETIME} & wait",
        )
        self._parent = psutil.Popen([*_UNSHARE, *boot], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd="/")
        network.machines.append(self)
        if (said := self._parent.stdout.readline()) != b"booted\n":
            raise RuntimeError(f"{name} did not boot: {said.decode()}")
        [self._init] = self._parent.children()
        link = f"ip link add name {name} master bridge0 up type veth peer name eth0 netns {self._init.pid}"
        subprocess.run(link.split(), check=True)
        self.run(*_shell("ip link set lo up", f"ip address add {self.address}/24 dev eth0", "ip link set eth0 up"))

    def start(self, *command: object, log: str | None = None, **options: Any) -> "subprocess.Popen[str]":
        """What it prints goes to a log beside the machines' disks."""
        entering = [
            "nsenter",
            f"--target={self._init.pid}",
            "--net",
            "--mount",
            "--uts",
            "--ipc",
            "--pid",
            "--wdns=/tmp",
        ]
        environment = {**os.environ, "HOME": "/tmp/home", **self.variables}
        with (self._logs / f"{log or self.name}.log").open("a") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **options}
            return subprocess.Popen([*entering, *map(str, command)], env=environment, text=True, **streams)

    def run(self, *command: object, seconds: float = 600) -> str:
        process = self.start(*command, stdout=subprocess.PIPE)
        printed = process.communicate(timeout=seconds)[0]
        if process.returncode:
            said = (self._logs / f"{self.name}.log").read_text()[-2000:]
            raise RuntimeError(f"On {self.name}, {shlex.join(map(str, command))} failed.\n{printed}{said}")
        return printed

    def drop_packets(self, port: int | None = None) -> None:
        """All that enter or leave it, or those of one of its ports. Nobody is told, as when a cable is pulled."""
        entering, leaving = (f"tcp {end} {port}" if port else "" for end in ("dport", "sport"))
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {packets} drop; }};"
            for hook, packets in (("input", f"iif eth0 {entering}"), ("output", f"oif eth0 {leaving}"))
        )
        self.run("nft", f"table inet fault {{ {' '.join(chains)} }}")

    def reconnect(self) -> None:
        self.run("nft", "delete table inet fault")

    def processes(self, title: str = "") -> set[psutil.Process]:
        """Those whose command starts so."""
        own, found = Path(f"/proc/{self._init.pid}/ns/pid").readlink(), set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == own and " ".join(process.cmdline()).startswith(
                    title
                ):
                    found.add(process)
        return found

    def end_processes(self) -> None:
        """Leave it as it was when it had booted."""
        for process in self.processes() - self.processes(f"sleep {LIFETIME}") - {self._init}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def power_off(self) -> None:
        """The kernel ends the processes of a namespace with its first."""
        if self._parent.poll() is None:
            self._init.kill()
            self._parent.communicate(timeout=60)

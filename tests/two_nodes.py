"""A two-node Ray cluster on loopback, held by a process of its own. The second node has two fake GPUs."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


class TwoNodes:
    def __init__(self, folder, cpus=1):
        self.scratch = tempfile.mkdtemp(prefix="quintain-", dir="/tmp")
        token = Path(folder, "token")
        # The nodes get a home of their own, as they would on other machines.
        environment = {**os.environ, "HOME": str(Path(folder, "nodes")), "RAY_TMPDIR": self.scratch}
        environment.pop("QUINTAIN_HOME", None)
        self.process = subprocess.Popen(
            [sys.executable, __file__, str(token), str(cpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.known = set()
        found = self._read()
        self.raylet = found["raylet"]
        self.environment = {
            "QUINTAIN_RAY_ADDRESS": found["address"],
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def _read(self):
        return json.loads(next(line for line in self.process.stdout if line.startswith('{"address"')))

    def processes(self, title=""):
        found = []
        with contextlib.suppress(psutil.Error):
            self.known |= set(psutil.Process(self.process.pid).children(recursive=True))
        for process in self.known:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != "zombie" and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def replace_second_node(self):
        """kill -9 all that runs on it, then start another."""
        self.processes()
        raylet = psutil.Process(self.raylet)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.raylet = self.ask("replace")["raylet"]

    def ask(self, command):
        """Have the holder, which is another Ray job, do something. The answer has the free CPUs and GPUs."""
        print(command, file=self.process.stdin, flush=True)
        return self._read()

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)


def hold(token, cpus):
    from quintain.cluster import local

    local.isolate(Path(token))
    import ray
    from ray.cluster_utils import Cluster

    common = {"num_cpus": int(cpus), "object_store_memory": 10**8}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(True, head_node_args={**common, "include_dashboard": False, "_system_config": quick})
    ray.init(cluster.address, log_to_driver=False)  # Through the head, which is never replaced.
    node = cluster.add_node(**common, num_gpus=2, wait=False)
    while True:
        raylet = node.all_processes["raylet"][0].process
        free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
        print(json.dumps({"address": cluster.address, "raylet": raylet.pid, **free}), flush=True)
        match sys.stdin.readline().strip():
            case "":
                return cluster.shutdown()
            case "replace":
                raylet.wait()
                node = cluster.add_node(**common, num_gpus=2, wait=False)
            case "hold":
                held = ray.util.placement_group([{"CPU": 1, "node:__internal_head__": 0.001}])
                ray.get(held.ready(), timeout=60)
            case "let go":
                ray.util.remove_placement_group(held)
            case "use the GPUs":
                ray.get(ray.remote(num_gpus=2)(lambda: None).remote(), timeout=60)


if __name__ == "__main__":
    hold(*sys.argv[1:])

"""Run campaigns under Ray's own autoscaler, from no workers and back, beside another Ray job.

python benchmarks/autoscaling.py [--autoscaler 1] [--check-isolation]

The autoscaler's fake provider starts its nodes on this machine, on fixed ports, and `ray start` probes outside
addresses. So the script puts itself in new network, PID and mount namespaces, and refuses to go on outside them.
When it ends, the kernel ends all that it started. It needs Linux, `unshare` and `ip`.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil

NAMESPACES = ("net", "pid", "mnt")
PATIENCE = 1200
CPUS = 2
NODE_TYPES = {"cpu": ({"CPU": CPUS}, 2), "gpu": ({"CPU": CPUS, "GPU": 1}, 1)}
HEAD_ID = "f" * 51 + "00000"  # The fake provider's.


def namespaces():
    return [str(Path("/proc/self/ns", name).readlink()) for name in NAMESPACES]


def enter_namespaces():
    unprivileged = ["--user", "--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *unprivileged, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with tempfile.TemporaryDirectory(prefix="qa-", dir="/tmp") as folder:  # Short, since it holds sockets.
        ours = ("QUINTAIN_", "RAY_", "MLFLOW_TRACKING")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        environment |= dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), folder)
        command = [*unshare, sys.executable, __file__, *sys.argv[1:], "--outside", *namespaces()]
        return subprocess.run(command, env=environment).returncode


def require_isolation(outside):
    faults = {
        "it shares a namespace with its caller": set(outside) & set(namespaces()),
        "it can see other processes": os.getpid() != 1 or psutil.pids() != [1],
        "it has a network interface that is up": any(each.isup for each in psutil.net_if_stats().values()),
        "its temporary directory is not a new one": any(Path(tempfile.gettempdir()).iterdir()),
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        sys.exit(f"Refusing to start Ray: {'; '.join(found)}.")


def start_head(folder, version):
    small = {"object_store_memory": 10**8}
    types = {
        name: {"resources": resources | small, "node_config": {}, "min_workers": 0, "max_workers": most}
        for name, (resources, most) in {**NODE_TYPES, "ray.head.default": ({"CPU": 0}, 0)}.items()
    }
    provider = {
        "type": "external",  # The type `fake_multinode` needs a file that Ray's wheel lacks.
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "head_node_id": HEAD_ID,
        "launch_multiple": True,
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    }
    config = {
        "cluster_name": "autoscaling",
        "provider": provider,
        "available_node_types": types,
        "head_node_type": "ray.head.default",
        "max_workers": sum(most for _, most in NODE_TYPES.values()),
        "idle_timeout_minutes": 0.2,
        "upscaling_speed": 1.0,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{role}_commands": [] for role in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
    }
    (folder / "cluster.json").write_text(json.dumps(config))
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_register_timeout_seconds="300",  # All the nodes share this machine's cores.
        RAY_health_check_failure_threshold="30",
    )
    fake = {"RAY_FAKE_CLUSTER": "1", "RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
    fake |= {"RAY_enable_autoscaler_v2": str(version - 1), "AUTOSCALER_UPDATE_INTERVAL_S": "2"}
    options = ["--head", "--num-cpus=0", "--include-dashboard=false", "--object-store-memory=100000000"]
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--autoscaling-config={folder}/cluster.json"]
    subprocess.run(command + options, env=os.environ | fake, check=True, stdout=subprocess.DEVNULL)


def other_task(seconds):
    import ray

    began = time.time()
    time.sleep(seconds)
    return {"node": ray.get_runtime_context().get_node_id(), "cpus": 1, "began": began, "ended": time.time()}


def peaks(spans):
    """The most CPUs in use at once on each node, by what the steps and tasks themselves recorded."""
    found = defaultdict(int)
    for span in spans:
        beside = [each for each in spans if each["node"] == span["node"]]
        used = sum(each["cpus"] for each in beside if each["began"] <= span["began"] < each["ended"])
        found[span["node"]] = max(found[span["node"]], used)
    return found


def rehearse(folder):
    import ray

    from quintain.core.errors import QuintainError
    from quintain.jobs import Client

    address = "127.0.0.1:6379"
    ray.init(address, log_to_driver=False, logging_level="ERROR")
    client = Client(home=folder / "home", ray_address=address)
    client.cluster.up()
    start, counts = time.time(), []

    def say(text):
        print(f"{time.time() - start:5.0f} s  {text}", flush=True)

    def count_workers():
        while ray.is_initialized():
            if [count := sum(node["Alive"] for node in ray.nodes()) - 1] != counts[-1:]:
                counts.append(count)
                say(f"{count} workers")
            time.sleep(0.5)

    def until(condition, what):
        deadline = time.time() + PATIENCE
        while not condition():
            assert time.time() < deadline, f"No sign of {what}: {client.cluster.status()}\n{cpu.logs()['message']}"
            time.sleep(0.5)

    threading.Thread(target=count_workers, daemon=True).start()
    timed = {"family": "timed", "plugins": [str(Path(__file__).with_name("timed_family.py"))]}
    on_gpu = {**timed, "name": "gpu", "threads": [1, 1], "seconds": 1, "execution": {"device": "cuda"}}
    on_cpu = {**timed, "name": "cpu", "threads": [1] * 60 + [2] * 4, "seconds": 4, "execution": {"device": "cpu"}}
    try:
        client.submit({**on_gpu, "execution": {"resources": {"accelerator_type:A100": 1}}})
        raise AssertionError("A request that no type of node meets was accepted.")
    except QuintainError as error:
        say(f"refused: {error}")
    assert counts == [0]
    gpu, cpu = client.submit(on_gpu), client.submit(on_cpu)
    until(lambda: counts[-1] == 3 and client.cluster.status()["running"] == 3 * CPUS, "a full cluster")

    say("every CPU runs a step; another job submits 9 tasks")
    asked = time.time()
    theirs = ray.get([ray.remote(other_task).remote(4) for _ in range(9)], timeout=PATIENCE)
    say(f"the other job is done; its first task waited {min(each['began'] for each in theirs) - asked:.0f} s")
    assert cpu.status()["state"] == "running", "The other job had to wait for the campaign's end."
    assert [each.wait(PATIENCE)["state"] for each in (gpu, cpu)] == ["done", "done"]
    say("both campaigns are done")

    ours = cpu.results(samples=True).to_pylist()
    with_gpu = gpu.results(samples=True).to_pylist()
    assert all(each["gpus"] == 1 for each in with_gpu)
    shared = {each["node"] for each in ours} & {each["node"] for each in theirs}
    most = peaks(ours + with_gpu + theirs)
    say(f"{len(shared)} nodes ran both jobs; most CPUs in use on each, of {CPUS}: {sorted(most.values())}")
    assert shared and max(most.values()) <= CPUS
    until(lambda: counts[-1] == 0, "the workers going")
    say("passed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--autoscaler", type=int, choices=(1, 2), default=2, help="the version of Ray's autoscaler")
    parser.add_argument("--check-isolation", action="store_true", help="enter the namespaces, and start nothing")
    parser.add_argument("--outside", nargs=len(NAMESPACES), help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.outside:
        sys.exit(enter_namespaces())
    require_isolation(given.outside)
    folder = Path(tempfile.gettempdir())
    if given.check_isolation:
        print(f"Isolated: {namespaces()}, processes {psutil.pids()}, interfaces {[*psutil.net_if_stats()]}, {folder}")
        return
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    start_head(folder, given.autoscaler)
    try:
        rehearse(folder)
    except BaseException:
        lines = (folder / "ray/session_latest/logs/monitor.log").read_text().splitlines()
        print(*[line for line in lines if "legacy field" not in line][-20:], sep="\n", file=sys.stderr)
        raise


if __name__ == "__main__":
    main()

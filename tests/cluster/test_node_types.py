"""Reading the types of node that an autoscaler can add. benchmarks/autoscaling.py runs a real one."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray.autoscaler._private.kuberay import node_provider
from ruamel.yaml import YAML

from quintain.cluster import ray_resources


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    """Starts a process with the arguments of Ray's autoscaler, for the cluster at an address."""
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address=f"{tmp_path}:1"))
    started = []

    def start(port, **config):
        (tmp_path / f"{port}.yaml").write_text(json.dumps(config))
        words = [f"--gcs-address={tmp_path}:{port}", f"--autoscaling-config={port}.yaml"]
        command = [sys.executable, "-Sc", "print(flush=True); input()", *words]
        started.append(subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        started[-1].stdout.readline()

    yield start
    for process in started:
        process.communicate(b"\n")


def test_types_come_from_this_clusters_autoscaler_and_leave_out_those_it_may_not_start(monitor):
    types = {
        "head": {"resources": {"CPU": 1}},
        "open": {"resources": {"CPU": 2}},
        "gpu": {"resources": {"CPU": 3, "GPU": 1}, "max_workers": 4},
        "closed": {"resources": {"CPU": 4}, "max_workers": 0},
    }
    monitor(2, available_node_types={"other": {"resources": {"CPU": 9}}})
    assert ray_resources.node_types() == []
    monitor(1, available_node_types=types, head_node_type="head", max_workers=8)
    assert ray_resources.node_types() == [{"CPU": 2}, {"CPU": 3, "GPU": 1}]


@pytest.mark.parametrize("scales", [True, False])
def test_on_kubernetes_they_come_from_the_raycluster(tmp_path, monkeypatch, scales):
    cluster = YAML(typ="safe").load(Path(ray_resources.__file__).parent / "deploy" / "kuberay.yaml")
    cluster["metadata"]["namespace"] = "team"
    cluster["spec"]["enableInTreeAutoscaling"] &= scales
    server = {"team": SimpleNamespace(get={"rayclusters/quintain": cluster}.__getitem__)}
    (tmp_path / "namespace").write_text("team")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "quintain")
    monkeypatch.setattr(ray_resources, "_POD_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setattr(node_provider, "KubernetesHttpApiClient", server.__getitem__)
    assert [(each["CPU"], each["GPU"]) for each in ray_resources.node_types()] == [(8, 1)] * scales

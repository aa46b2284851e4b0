import re
import subprocess
from pathlib import Path

import pytest
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

DEPLOY = Path(__file__).parents[2] / "cluster" / "deploy"


def load(name):
    return YAML(typ="safe").load(DEPLOY / name)


def test_the_launcher_file_meets_rays_schema_and_turns_authentication_on():
    launcher = load("ray-launcher.yaml")
    validate_config(prepare_config(launcher))
    for role in ("head", "worker"):
        assert "RAY_AUTH_MODE=token" in launcher[f"{role}_start_ray_commands"][-1]


def test_the_kuberay_manifest_turns_authentication_on_for_the_pinned_ray():
    import ray

    spec = load("kuberay.yaml")["spec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_compose_has_no_default_secret_and_publishes_on_loopback_only():
    assert {use[1] for use in re.findall(r"\$\{(\w+)(..)", (DEPLOY / "compose.yaml").read_text())} == {":?"}
    ports = [port for service in load("compose.yaml")["services"].values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.parametrize("given", [{}, {"QUINTAIN_DB_URL": "postgresql://db"}])
def test_the_slurm_script_refuses_to_start_without_shared_stores(given):
    done = subprocess.run(["/bin/bash", DEPLOY / "slurm.sh"], env=given, capture_output=True, text=True)
    assert done.returncode and ("QUINTAIN_ARTIFACTS" if given else "QUINTAIN_DB_URL") in done.stderr

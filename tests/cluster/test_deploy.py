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


@pytest.mark.parametrize("role", ["head", "worker"])
def test_the_launcher_takes_each_variable_as_it_is_written(tmp_path, role):
    url = "s3://bucket/quintain?endpoint_override=host:9000&region=$east 1"
    (tmp_path / ".quintain.env").write_text(f"# stores\n\nQUINTAIN_ARTIFACTS={url}")
    setting_up = load("ray-launcher.yaml")[f"{role}_start_ray_commands"][-1].partition("~/quintain-venv")[0]
    command = ["/bin/bash", "-c", f"{setting_up} /usr/bin/printenv QUINTAIN_ARTIFACTS"]
    assert subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True).stdout == f"{url}\n"


def test_the_launcher_puts_ray_on_the_path_once(tmp_path):
    [command] = [each for each in load("ray-launcher.yaml")["setup_commands"] if "PATH" in each]
    twice = ["/bin/bash", "-c", f"{command}; {command}; . ~/.bashrc; echo $PATH"]
    done = subprocess.run(twice, env={"HOME": str(tmp_path), "PATH": "/bin"}, capture_output=True, text=True)
    assert done.stdout == f"{tmp_path}/quintain-venv/bin:/bin\n"


def test_the_kuberay_manifest_turns_authentication_on_for_the_pinned_ray():
    import ray

    spec = load("kuberay.yaml")["spec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_image_has_the_c_compiler_that_triton_needs():
    [installed] = re.findall(r"apt-get install (.*)", (DEPLOY / "Dockerfile").read_text())
    assert {"gcc", "libc6-dev"} <= set(installed.split())


def test_compose_has_no_default_secret_and_publishes_on_loopback_only():
    assert {use[1] for use in re.findall(r"\$\{(\w+)(..)", (DEPLOY / "compose.yaml").read_text())} == {":?"}
    ports = [port for service in load("compose.yaml")["services"].values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.parametrize("given", [{}, {"QUINTAIN_DB_URL": "postgresql://db"}])
def test_the_slurm_script_refuses_to_start_without_shared_stores(given):
    done = subprocess.run(["/bin/bash", DEPLOY / "slurm.sh"], env=given, capture_output=True, text=True)
    assert done.returncode and ("QUINTAIN_ARTIFACTS" if given else "QUINTAIN_DB_URL") in done.stderr

"""Attacks the toy model behind real MLServer and `mlflow models serve`. It is run by hand, and is no part of CI.

    python -m venv /tmp/a && /tmp/a/bin/pip install mlserver
    python -m venv /tmp/b && /tmp/b/bin/pip install mlflow
    python tests/real_servers.py /tmp/a /tmp/b

Each server must listen on loopback alone, give the rows of the same model in torch, and log as many requests as
Quintain reports.
"""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from conftest import write_images
from served_model import WEIGHT, in_torch

from quintain.db.mirror import QUIET
from quintain.jobs import Client

PREDICT = f"""
import numpy as np

def logits(x):
    weight = np.float32({WEIGHT.tolist()})
    return (x.reshape(len(x), 192) - 0.5) @ weight.T
"""
MLSERVER = """
from mlserver import MLModel
from mlserver.codecs import NumpyRequestCodec

class Toy(MLModel):
    async def predict(self, payload):
        return NumpyRequestCodec.encode_response(self.name, logits(NumpyRequestCodec.decode_request(payload)))
"""
MLFLOW = """
import mlflow

class Toy(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return logits(model_input)

x = np.zeros((2, 3, 8, 8), np.float32)
signature = mlflow.models.infer_signature(x, logits(x))
mlflow.pyfunc.save_model("model", python_model=Toy(), signature=signature, pip_requirements=[])
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(command, folder, environment, port):
    """Yields a function that counts the requests in the server's log."""
    log = folder / "server.log"
    options = {"cwd": folder, "env": environment, "stderr": subprocess.STDOUT, "start_new_session": True}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, **options) as server:
        try:
            while not re.search("startup complete.*running on|running on.*startup complete", log.read_text(), re.S):
                assert server.poll() is None, log.read_text()
                time.sleep(0.5)
            time.sleep(2)
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
            bound = {each.laddr for one in family for each in one.net_connections() if each.status == "LISTEN"}
            assert port in {each.port for each in bound}
            assert all(ipaddress.ip_address(each.ip.removeprefix("::ffff:")).is_loopback for each in bound), bound
            yield lambda: len(re.findall(r'"(?:GET|POST) /', log.read_text()))
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def mlserver(venv, folder, environment, port):
    (folder / "toy.py").write_text(PREDICT + MLSERVER)
    ports = {"http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    (folder / "settings.json").write_text(
        json.dumps({"host": "127.0.0.1", "parallel_workers": 0, "debug": True, **ports})
    )
    (folder / "model-settings.json").write_text(json.dumps({"name": "toy", "implementation": "toy.Toy"}))
    return [venv / "bin/mlserver", "start", "."], "/v2/models/toy"


def mlflow(venv, folder, environment, port):
    subprocess.run([venv / "bin/python", "-c", PREDICT + MLFLOW], cwd=folder, env=environment, check=True)
    options = ["-m", "model", "--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    return [venv / "bin/mlflow", "models", "serve", *options], "/invocations"


def main(folder, *venvs):
    write_images(folder / "test.parquet", 32)
    client = Client(home=folder / "home", executor="inline")
    base = {"family": "blackbox", "data": {"test": str(folder / "test.parquet")}, "attacks": ["square", "rays"]}

    def run(victim):
        handle = client.run({**base, "threat": {"eps": 0.04, "budget": 100}, "victims": [victim]})
        assert handle.status()["state"] == "done", handle.logs()["message"].to_pylist()
        return handle.id, handle.results(samples=True).select(["attack", "sample", "outcome", "queries"])

    _, expected = run(in_torch())
    for prepare, venv in zip((mlserver, mlflow), map(Path, venvs), strict=True):
        own, port = Path(tempfile.mkdtemp(dir=folder)), free_port()
        environment = {**QUIET, "HOME": str(own), "PATH": f"{venv}/bin:/usr/bin:/bin", "PYTHONUNBUFFERED": "1"}
        command, path = prepare(venv, own, environment, port)
        with serving(command, own, environment, port) as logged:
            campaign, rows = run({"name": "http", "url": f"http://127.0.0.1:{port}{path}"})
            [reported] = client.requests(campaign).values()
            print(f"{prepare.__name__}: same rows {rows == expected}; {reported} requests reported, {logged()} logged")
            assert rows == expected and reported == logged()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])

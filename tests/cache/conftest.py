"""A small user's project, run on workspaces with a past and on a new one."""

import itertools
import json
import textwrap

import pytest
from toy_project import GOOD, MODEL_FILE

from quintain.jobs import Client
from quintain.jobs.runtime.executors import InlineExecutor, RayExecutor


class Project:
    def __init__(self, folder, toy, workspaces, new_workspace):
        self.folder, self.workspaces, self.new_workspace = folder, workspaces, new_workspace
        self.keys = {
            "name": folder.parent.name,
            "family": "blackbox",
            "data": {"test": str(toy / "test.parquet"), "limit": 16},
            "victims": [{"name": "factory", "call": "model.py:build"}],
            "threat": {"eps": 0.04, "budget": 4},
            "attacks": ["square"],
        }
        self.last = {}

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def model(self, source="", name="model.py", built=GOOD, answered=GOOD):
        """A victim whose scores are multiplied by two expressions: one as it is built, one as it answers."""
        return self.write(name, MODEL_FILE.format(source=textwrap.dedent(source), built=built, answered=answered))

    def file(self, **keys):
        return self.write("campaign.yaml", json.dumps({**self.keys, **keys}))

    def rows(self, client, **keys):
        handle = self.last[client] = client.run(self.file(**keys))
        assert handle.status()["state"] == "done", handle.logs()["message"].to_pylist()
        return handle.results(samples=True).drop_columns("campaign").to_pylist()

    def agreed(self, **keys):
        """The rows of a new workspace, which those with a past must give too."""
        fresh = self.rows(self.new_workspace(), **keys)
        for client in self.workspaces:
            assert self.rows(client, **keys) == fresh
        return fresh

    def verdicts(self, **keys):
        """For each victim, whether it classifies most images correctly."""
        found = {}
        for row in self.agreed(**keys):
            found.setdefault(row["victim"], []).append(row["outcome"] in ("success", "failure"))
        return [sum(correct) > len(correct) / 2 for correct in found.values()]

    def is_good(self, **keys):
        [good] = self.verdicts(**keys)
        return good

    def is_cached(self, **keys):
        plans = [client.plan(self.file(**keys)) for client in self.workspaces]
        [cached] = {plan["cached_steps"] == plan["steps"] for plan in plans}
        return cached

    def logs(self):
        return ["\n".join(self.last[client].logs()["message"].to_pylist()) for client in self.workspaces]


@pytest.fixture(autouse=True)
def _without_mlflow(request, monkeypatch):
    """A new MLflow store for each new workspace would take most of the time."""
    if "mirrored" not in request.fixturenames:
        for executor in (InlineExecutor, RayExecutor):
            monkeypatch.setattr(executor, "mirror", lambda *_: None)


@pytest.fixture
def mirrored():
    return None


@pytest.fixture
def make_project(tmp_path, toy):
    numbers = itertools.count()

    def new_workspace():
        return Client(home=tmp_path / f"home{next(numbers)}", executor="inline")

    def make(*others):
        return Project(tmp_path / "project", toy, [new_workspace(), *others], new_workspace)

    return make


@pytest.fixture
def project(make_project, cluster):
    """Its workspaces with a past are an inline one and a warm cluster."""
    return make_project(cluster)


@pytest.fixture
def inline_project(make_project):
    return make_project()

import io
import os
import textwrap
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from hypothesis import settings
from PIL import Image

from quintain.db.database import Database
from quintain.jobs import Client

os.environ["HF_HUB_OFFLINE"] = "1"  # Planning asks the Hub which weights a name stands for.

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# A linear classifier whose classes are the mean images of `write_images`. It needs no training.
MODEL = """
import numpy as np
import torch
from torch import nn

def templates():
    return np.random.default_rng(7).choice([-1.0, 1.0], (4, 3, 8, 8))

def build():
    linear = nn.Linear(192, 4)
    linear.weight.data = torch.tensor(templates(), dtype=torch.float32).flatten(1) / 4
    linear.bias.data = -0.5 * linear.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), linear).eval()
"""


def write_images(path, count, seed=0):
    """8×8 colour images of four classes, faint enough that MODEL errs on some and an attack breaks others."""
    rng = np.random.default_rng(seed)
    templates = np.random.default_rng(7).choice([-1.0, 1.0], (4, 3, 8, 8))
    labels = np.arange(count) % 4
    strength = rng.uniform(0, 0.07, (count, 1, 1, 1))
    pixels = np.clip(0.5 + strength * templates[labels] + rng.normal(0, 0.1, (count, 3, 8, 8)), 0, 1)
    cells = []
    for image in np.uint8(pixels * 255):
        buffer = io.BytesIO()
        Image.fromarray(image.transpose(1, 2, 0)).save(buffer, "PNG")
        cells.append({"bytes": buffer.getvalue()})
    pq.write_table(pa.table({"image": cells, "label": labels}), path, row_group_size=25)


def pytest_collection_modifyitems(items):
    """A test that uses the fixture `cluster` or `browser` has that marker too."""
    for item in items:
        for name in {"cluster", "browser"}.intersection(item.fixturenames):
            item.add_marker(name)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the developer's own workspace, database or cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("QUINTAIN_", "MLFLOW_TRACKING"))]:
            patch.delenv(name)
        patch.setenv("QUINTAIN_HOME", str(tmp_path_factory.mktemp("default-home")))
        yield


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with train.parquet, test.parquet and model.py."""
    folder = tmp_path_factory.mktemp("toy")
    write_images(folder / "train.parquet", 400, seed=1)
    write_images(folder / "test.parquet", 64)
    (folder / "model.py").write_text(MODEL)
    return folder


@pytest.fixture(scope="session")
def campaign(toy):
    """Makes a small campaign on the toy data; keywords replace its keys."""

    def make(**keys):
        return {
            "family": "blackbox",
            "data": {"train": str(toy / "train.parquet"), "test": str(toy / "test.parquet")},
            "victims": [{"name": "factory", "call": f"{toy}/model.py:build"}],
            "threat": {"norm": "linf", "eps": 0.04, "budget": 200},
            "attacks": ["square"],
            **keys,
        }

    return make


@pytest.fixture
def victim(tmp_path):
    """Makes a factory victim from source that follows MODEL's, whose `build` is there as `plain`."""

    def make(source, **keys):
        path = tmp_path / f"victim{len(list(tmp_path.glob('victim*.py')))}.py"
        path.write_text(MODEL + "\nplain = build\n" + textwrap.dedent(source))
        return {"name": "factory", "call": f"{path}:build", **keys}

    return make


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """An inline client. Tests share its cache."""
    return Client(home=tmp_path_factory.mktemp("home"), executor="inline")


@pytest.fixture(scope="session")
def evaluate(client, campaign):
    """Runs a campaign inline, and returns its per-sample rows and its metrics by (attack, defense, metric)."""

    def run(**keys):
        handle = client.run(campaign(**keys))
        assert handle.status()["state"] == "done", [cell["error"] for cell in client.cells(handle.id)]
        metrics = {(row["attack"], row["defense"], row["metric"]): row for row in handle.results().to_pylist()}
        return handle.results(samples=True).drop_columns("campaign").to_pylist(), metrics

    return run


@pytest.fixture(scope="session")
def postgres():
    """The URL of a throw-away server. `.ci/run` provides one; without it the PostgreSQL tests are skipped."""
    url = os.environ.get("TEST_POSTGRES_URL")
    if not url:
        assert not os.environ.get("CI"), "CI must test PostgreSQL"
        pytest.skip("TEST_POSTGRES_URL is not set")
    return sa.make_url(url)


@pytest.fixture(scope="session")
def s3():
    from mock_s3 import serving

    with serving() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def db_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/quintain.db"
    server, name = request.getfixturevalue("postgres"), f"test_{uuid.uuid4().hex}"
    with sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    return server.set(database=name).render_as_string(hide_password=False)


@pytest.fixture
def database(db_url):
    opened = Database.open(db_url)
    yield opened
    opened.engine.dispose()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A client whose local cluster of two slots is up."""
    client = Client(home=tmp_path_factory.mktemp("cluster"), workers=2)
    client.cluster.up()
    yield client
    client.cluster.down()


@pytest.fixture(scope="session")
def both_ways(client, cluster):
    """A campaign's per-sample rows from the inline executor, and from Ray tasks that query hosts."""

    def run(campaign, timings=()):
        handles = client.run(campaign), cluster.run({**campaign, "execution": {"placement": "remote"}})
        for handle in handles:
            assert handle.status()["state"] == "done", handle.logs()["message"].to_pylist()
        return [handle.results(samples=True).drop_columns(["campaign", *timings]).to_pylist() for handle in handles]

    return run

"""Whatever a user's code depends on is in its key, travels with it, and is read from the copy."""

import http.server
import json
import shutil
import threading

import pytest
import safetensors.torch
import torch
from engine_kit import until
from toy_project import BAD, GOOD, asker, most_queries

from quintain.core.errors import QuintainError
from quintain.core.submission import Submission
from quintain.db import campaigns
from quintain.jobs.planning.document import JobFile


def write_json(path, sign):
    path.write_text(json.dumps({"sign": sign}))


def write_module(path, sign):
    path.write_text(f"SIGN = {sign}")


def write_presence(path, sign):
    path.unlink(missing_ok=True) if sign == GOOD else path.touch()


# Names are computed, so that only watching can find them. Each sign stays out of the model's weights.
READS = {
    "configuration": ("configs/m1.json", write_json, "", "json.load(open(HERE / 'configs' / f'm{1}.json'))['sign']"),
    "safetensors": (
        "../w1.safetensors",
        lambda path, sign: safetensors.torch.save_file({"sign": torch.tensor(sign)}, path),
        "from safetensors import safe_open",
        "int(safe_open(f'{HERE.parent}/w{1}.safetensors', 'pt').get_tensor('sign'))",
    ),
    "torch.load": (
        "w1.pt",
        lambda path, sign: torch.save(torch.tensor(sign), path),
        "",
        "int(torch.load(f'@/w{1}.pt', mmap=True))",
    ),
    "sys.path": (
        "../lib/signs.py",
        write_module,
        "sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'lib'))\nimport signs",
        "signs.SIGN",
    ),
    "by location": (
        "c1.py",
        write_module,
        "from importlib import util\nspec = util.spec_from_file_location('c', HERE / f'c{1}.py')\n"
        "spec.loader.exec_module(c := util.module_from_spec(spec))",
        "c.SIGN",
    ),
    "listing": ("extra/x1.on", write_presence, "", "(-1) ** len(list((HERE / 'extra').glob('*.on')))"),
    "absence": ("flip1", write_presence, "", "(-1) ** (HERE / f'flip{1}').exists()"),
    "working folder": ("../cwd/s1.json", write_json, "", "json.load(open(f's{1}.json'))['sign']"),
}  # fmt: skip


@pytest.fixture
def reading(monkeypatch):
    def make(project, kind, when):
        name, write, source, expression = READS[kind]
        project.model(source, **{when: f"({expression})".replace("@", str(project.folder))})
        (path := project.folder / name).parent.mkdir(exist_ok=True)
        if kind == "working folder":
            monkeypatch.chdir(path.parent)
        return lambda sign: write(path, sign)

    return make


@pytest.mark.parametrize(("kind", "when"), [*zip(READS, ["built", "answered"] * 4, strict=True)])
def test_a_change_to_what_the_code_reads_is_seen(project, reading, kind, when):
    write = reading(project, kind, when)
    for sign in (GOOD, BAD):
        write(sign)
        assert project.is_good() == (sign == GOOD)
    write(GOOD)
    assert project.is_cached()


@pytest.mark.slow
@pytest.mark.parametrize("kind", READS)
def test_a_queued_campaign_runs_from_the_copy(inline_project, reading, kind):
    project, [client] = inline_project, inline_project.workspaces
    write = reading(project, kind, "answered")
    write(GOOD)
    expected = project.rows(project.new_workspace())
    plan = client._plan(JobFile.load(project.file()), {}, Submission())
    campaigns.enqueue(client.database, queued := campaigns.new_id(), plan, "nobody")
    write(BAD)
    shutil.rmtree(project.folder)
    assert client.resume(queued).results(samples=True).drop_columns("campaign").to_pylist() == expected


def test_a_module_on_the_submitters_pythonpath(project, monkeypatch):
    project.model("import signs", built="signs.SIGN")
    for folder, sign in (("one", GOOD), ("two", BAD)):
        path = project.write(f"../{folder}/signs.py", f"SIGN = {sign}").parent.resolve()
        monkeypatch.syspath_prepend(path)
        monkeypatch.setenv("PYTHONPATH", str(path))
        assert project.is_good() == (sign == GOOD)


def test_variables_apply_and_their_values_are_stored_nowhere(project, monkeypatch, mirrored):
    project.model(
        built="json.loads((HERE / os.environ['CK' + 'PT']).read_text())['sign']", answered="len(os.getenv('KEY'))"
    )
    project.write("asker.py", asker(1, "assert sample.label, os.environ['KEY']"))
    monkeypatch.setenv("KEY", "hunter2hunter2")
    for name, sign in (("secret-one.json", GOOD), ("secret-two.json", BAD)):
        write_json(project.folder / name, sign)
        monkeypatch.setenv("CKPT", name)
        rows, others = (project.rows(each, plugins=["asker.py"], attacks=["asker"]) for each in project.workspaces)
        assert rows == others and (sum(row["outcome"] == "skipped" for row in rows) < len(rows) / 2) == (sign == GOOD)
        assert sign == BAD or any("${KEY}" in (row["error"] or "") for row in rows)
    monkeypatch.setenv("CKPT", "secret-gone.json")
    with pytest.raises(QuintainError, match=r"No such file.*\$\{CKPT\}"):
        project.workspaces[1].run(project.file())
    for client in project.workspaces:
        stored = [path for path in client.settings.home.rglob("*") if path.is_file()]
        assert any(path.name == "mlflow.db" for path in stored)
        assert [path for path in stored if any(value in path.read_bytes() for value in (b"hunter2h", b"secret-"))] == []


def test_a_variable_that_is_no_longer_the_submitters_is_refused_by_name(inline_project, monkeypatch):
    project, [client] = inline_project, inline_project.workspaces
    project.model(built="int(os.environ['SIGN'])")
    monkeypatch.setenv("SIGN", "1")
    campaigns.enqueue(
        client.database, queued := campaigns.new_id(), client._plan(JobFile.load(project.file()), {}, Submission()), ""
    )
    monkeypatch.setenv("SIGN", "-1")
    assert client.resume(queued).status()["state"] == "failed"
    assert "model.py reads the environment variable SIGN" in client.cells(queued)[0]["error"]


def test_a_hidden_file_counts_but_is_not_copied(inline_project):
    project = inline_project
    project.model(built="int((HERE / '.env').read_text().split()[0])")
    for sign in (GOOD, BAD):
        project.write(".env", f"{sign} hunter2")
        assert project.is_good() == (sign == GOOD)
    stored = project.workspaces[0].settings.home.rglob("*")
    assert not any(path.is_file() and b"hunter2" in path.read_bytes() for path in stored)


def test_what_only_a_step_reads_is_true_at_once_and_cached_from_the_next_run(project, monkeypatch):
    project.model()
    project.write("asker.py", asker("int((Path(__file__).parent / f'n{1}').read_text()) + int(os.environ[f'N{1}'])"))
    keys = {"plugins": ["asker.py"], "attacks": ["asker"]}
    project.write("n1", "1")
    monkeypatch.setenv("N1", "1")
    assert most_queries(project.agreed(**keys)) == 2
    assert all("planning had not seen" in log for log in project.logs())
    project.write("n1", "2")
    assert most_queries(project.agreed(**keys)) == 3 and project.is_cached(**keys)
    monkeypatch.setenv("N1", "2")
    assert most_queries(project.agreed(**keys)) == 4


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(self.server.sign).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.ask = f"float(urlopen('http://127.0.0.1:{server.server_port}').read())"
        yield server
        server.shutdown()


def test_a_factory_that_asks_a_redeployed_url(project, server):
    project.model("from urllib.request import urlopen", answered=server.ask)
    victims = [{"name": "factory", "call": "model.py:build", "optimize": False}]
    for server.sign in (GOOD, BAD):
        assert project.is_good(victims=victims) == (server.sign == GOOD)
    server.sign = GOOD * (1 + 2e-6)  # As on another processor.
    assert project.is_cached(victims=victims)
    server.sign = GOOD * 1.001
    assert not project.is_cached(victims=victims)


def test_a_random_model_is_recognised_but_not_a_different_one(inline_project, server):
    project = inline_project
    noise = "torch.tensor(np.random.default_rng().normal(1, 0.05, (len(x), 4))).float()"
    project.model("from urllib.request import urlopen", built=server.ask, answered=noise)
    server.sign = GOOD
    project.rows(project.workspaces[0])
    assert project.is_cached()
    server.sign = BAD
    assert not project.is_cached()


def test_timm_weights_that_changed_under_one_name(project, monkeypatch, tmp_path):
    """The plug-in points the name at a file, in whichever process plans or loads it, as a new upload would."""
    import timm

    weights, name = tmp_path / "weights.pt", "test_resnet.r160_in1k"
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs[name], "file", None)
    project.write("hub.py", f"import timm\ntimm.models._registry._model_pretrained_cfgs[{name!r}].file = '{weights}'")
    keys = {"plugins": ["hub.py"], "victims": [f"timm/{name}"], "threat": {"eps": 0.01, "budget": 1}}
    keys["data"] = {**project.keys["data"], "limit": 4, "size": 32}
    state = timm.create_model(name).state_dict()
    for label in (0, 1):
        state["fc.bias"][:] = 100 * (torch.arange(1000) == label)
        torch.save(state, weights)
        assert [row["sample"] % 4 for row in project.agreed(**keys) if row["outcome"] != "skipped"] == [label]
    assert project.is_cached(**keys)


def test_harmless_edits_rerun_nothing(project, toy):
    project.write("ops.py", "SIGN = 1")
    model = project.model("import ops", built="ops.SIGN")
    shutil.copy(toy / "test.parquet", project.folder)
    project.agreed(data={"test": "test.parquet", "limit": 8})
    model.write_text(f'"""My model."""\n# A comment\n{model.read_text()}\n')
    project.write("ops.py", "SIGN = (1)  # Why not.")
    project.write("train.py", "unrelated = True")
    (project.folder / "test.parquet").rename(project.folder / "holdout.parquet")
    project.folder = project.folder.rename(project.folder.with_name("moved"))
    assert project.is_cached(data={"test": "holdout.parquet", "limit": 8})


def test_a_warm_cluster_keeps_a_model_loaded_between_campaigns_but_not_for_a_fresh_one(project, cluster, tmp_path):
    loads = tmp_path / "loads"
    project.model(f"print(os.getpid(), file=open({str(loads)!r}, 'a'))")

    def hosts_that_loaded(fresh=False, **keys):
        loads.write_text("")
        handle = cluster.run(project.file(execution={"workers": 1}, **keys), fresh=fresh)
        assert until(lambda: handle.status()["state"]) == "done"
        return len(loads.read_text().split()) - 1  # The planner builds it too.

    assert [hosts_that_loaded(seed=0), hosts_that_loaded(seed=1), hosts_that_loaded(True, seed=1)] == [1, 0, 1]

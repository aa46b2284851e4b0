"""Users' code as it is found: it runs from its copy as it does in place, and is cached."""

import shutil

import pytest
import torch
from toy_project import BAD, GOOD

from quintain.core.errors import QuintainError
from quintain.core.session import Session
from quintain.tasks.images.diffusion import pretrained

# The source before the model, the expression for its sign, and the file that holds the sign with its form.
PROJECTS = {
    "torch.hub": (
        "",
        "torch.hub.load(str(HERE / 'repo'), 'sign', source='local')",
        ("repo/hubconf.py", "def sign():\n    return {}"),
    ),
    "fetched once": (
        "import shutil\nif not (HERE / 'got').exists():\n    shutil.copy2(HERE / f's{1}', HERE / 'got')",
        "int((HERE / 'got').read_text()) ** 2 * int((HERE / f's{1}').read_text())",
        ("s1", "{}"),
    ),
    "temporary files": (
        "import tempfile\nwith tempfile.TemporaryDirectory() as d:\n"
        "    torch.save(torch.tensor(int((HERE / f's{1}').read_text())), d + '/w.pt')\n    W = torch.load(d + '/w.pt')",
        "int(W)",
        ("s1", "{}"),
    ),
    "walk": (
        "FOUND = [os.path.join(top, name) for top, _, names in os.walk(HERE / 'deep') for name in names]",
        "int(np.loadtxt(FOUND[0]))",
        ("deep/er/s1", "{}"),
    ),
    "chdir": ("os.chdir(os.path.dirname(os.path.abspath(__file__)))", "int(open(f's{1}').read())", ("s1", "{}")),
    "script and dataclass": (
        "from parts.settings import Settings, twice",
        "Settings().sign * int(twice(torch.ones(())))",
        (
            "parts/settings.py",
            "from __future__ import annotations\nimport dataclasses, torch\n@dataclasses.dataclass\n"
            "class Settings:\n    sign: int = {}\n@torch.jit._script.script\ndef twice(x):\n    return torch.add(x, x)",
        ),
    ),
    "package data": (
        "import importlib.resources",
        "int(importlib.resources.files('pack').joinpath(f's{1}').read_text())",
        ("pack/s1", "{}"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROJECTS)
def test_it_is_seen_and_cached(inline_project, kind):
    project, [client] = inline_project, inline_project.workspaces
    source, sign, (name, form) = PROJECTS[kind]
    project.model(source, built=sign)
    project.write("pack/__init__.py", "")
    for value in (GOOD, BAD):
        project.write(name, form.format(value))
        rows = project.rows(client)
        assert (sum(row["outcome"] == "skipped" for row in rows) < len(rows) / 2) == (value == GOOD)
    assert project.is_cached(), project.logs()


def test_a_transformers_folder_is_read_from_its_copy(inline_project):
    transformers = pytest.importorskip("transformers")
    project, [client] = inline_project, inline_project.workspaces
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=4)
    source = "from pathlib import Path\nfrom transformers import ResNetForImageClassification as Net\n"
    project.write("model.py", source + "def build():\n    return Net.from_pretrained(Path(__file__).parent / 'saved')")
    model = transformers.ResNetForImageClassification(config)
    model.classifier[1].bias.data = 100 * torch.eye(4)[2]
    model.save_pretrained(project.folder / "saved")
    project.rows(client)
    exported = client.export(project.last[client].id)
    shutil.rmtree(project.folder)
    rows = client.run(exported, {"seed": 1}).results(samples=True).to_pylist()
    assert {row["sample"] % 4 for row in rows if row["outcome"] != "skipped"} == {2}


def test_a_prior_on_the_hub_is_named_by_its_commit(monkeypatch, inline_project):
    found = []
    for commit in "ab":
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, at=commit * 40, **__: f"/snapshots/{at}")
        with Session(inline_project.workspaces[0]._here.runner.inputs, submitters_variables=True).entered():
            found.append(pretrained.name_and_commit(pretrained.pinned("owner/prior")))
    assert found == [("owner/prior", "a" * 40), ("owner/prior", "b" * 40)]


def test_a_compiled_model(inline_project):
    project = inline_project
    source = project.model(answered="torch.tensor(1.0)").read_text()
    project.write(
        "model.py", source + "\nplain = build\nbuild = lambda: torch.compile(plain(), backend='eager', fullgraph=True)"
    )
    rows = project.rows(project.workspaces[0])
    assert "error" not in {row["outcome"] for row in rows} and project.is_cached()


def test_a_library_that_was_installed_again_is_refused_until_a_restart(inline_project, monkeypatch):
    project, [client] = inline_project, inline_project.workspaces
    library = project.write("../site-packages/my_signs.py", f"SIGN = {GOOD}").resolve()
    monkeypatch.syspath_prepend(library.parent)
    project.model("import my_signs", built="my_signs.SIGN")
    client.plan(project.file())
    library.write_text(f"SIGN = {BAD}")
    with pytest.raises(QuintainError, match="my_signs has been installed again"):
        client.plan(project.file())

"""Two users' files never share a module, and an edited one never runs as its old self."""

import os
import sys

import pytest
from toy_project import BAD, GOOD, asker, most_queries

from quintain.core.errors import QuintainError

BOTH = [{"name": "factory", "call": f"{folder}/model.py:build", "label": folder} for folder in "ab"]


def test_namespace_packages_of_one_name(project):
    for folder, sign in (("a", GOOD), ("b", BAD)):
        project.model("from models import net", f"{folder}/model.py", built="net.SIGN")
        project.write(f"{folder}/models/net.py", f"SIGN = {sign}")
    assert project.verdicts(victims=BOTH) == [True, False]


def test_imports_inside_forward_on_hosts_that_keep_both_models(project):
    for folder, sign, how in (("a", GOOD, "__import__"), ("b", BAD, "importlib.import_module")):
        project.model("import importlib", f"{folder}/model.py", answered=f"{how}('op' + 's').SIGN")
        project.write(f"{folder}/ops.py", f"SIGN = {sign}")
    remote = {"execution": {"placement": "remote"}}
    assert project.verdicts(victims=BOTH, **remote) == [True, False]
    assert project.is_good(victims=BOTH[:1], seed=1)


def test_an_ensemble_of_two_users_models_and_a_plugin_in_one_step(project):
    for folder, sign in (("a", GOOD), ("b", 2 * GOOD)):
        check = f"def sign():\n    import ops\n    assert ops.OWNER == {folder!r}\n    return ops.SIGN"
        project.model(check, f"{folder}/model.py", answered="sign()")
        project.write(f"{folder}/ops.py", f"SIGN, OWNER = {sign}, {folder!r}")
    project.write("attack/asker.py", asker("ops.QUERIES", "import ops"))
    keys = {"victims": BOTH[:1], "defenses": [{"name": "ensemble", "members": BOTH[1:]}]}
    for queries in (2, 3):
        project.write("attack/ops.py", f"QUERIES = {queries}")
        rows = project.agreed(plugins=["attack/asker.py"], attacks=["asker"], **keys)
        assert most_queries(rows) == queries and "error" not in {row["outcome"] for row in rows}


def test_a_method_defined_in_a_helper_that_two_plugins_import(inline_project):
    project = inline_project
    project.model()
    for name in ("one.py", "two.py"):
        project.write(name, "import shared")
    for queries in (2, 3):
        project.write("shared.py", asker(queries))
        assert most_queries(project.agreed(plugins=["one.py", "two.py"], attacks=["asker"])) == queries


def test_the_callers_own_modules_folder_and_variables_are_left_alone(inline_project, monkeypatch):
    project = inline_project
    project.write("mine/ops.py", f"SIGN = {BAD}")
    monkeypatch.syspath_prepend(project.folder / "mine")
    monkeypatch.delitem(sys.modules, "ops", raising=False)
    own = __import__("ops")
    project.write("ops.py", f"SIGN = {GOOD}")
    source = "import ops\nsys.path.append('/nowhere')\nos.chdir(HERE)\nos.environ['SET_BY_THE_MODEL'] = '1'"
    project.model(source, built="ops.SIGN * int(os.environ['SET_BY_THE_MODEL'])")
    before = sys.path[:], sys.meta_path[:], os.getcwd(), dict(os.environ), open, os.stat
    assert project.is_good()
    after = sys.path, sys.meta_path, os.getcwd(), dict(os.environ), open, os.stat
    assert sys.modules.pop("ops") is own and before == after and before[-1] is after[-1]


def test_a_pickled_model_finds_its_own_classes(inline_project):
    project = inline_project
    for folder, sign in (("a", GOOD), ("b", BAD)):
        project.write(f"{folder}/parts.py", f"class Part:\n    SIGN = {sign}")
        project.write(f"{folder}/part.pkl", "cparts\nPart\n.")
        project.model("import pickle", f"{folder}/model.py", "pickle.loads((HERE / 'part.pkl').read_bytes()).SIGN")
    assert project.verdicts(victims=BOTH) == [True, False]
    assert project.is_cached(victims=BOTH)


def test_an_entry_point_plugin_edited_under_a_warm_cluster(project, monkeypatch):
    project.model()
    project.write("site/askers-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: askers\nVersion: 1\n")
    project.write("site/askers-1.dist-info/entry_points.txt", "[quintain.plugins]\naskers = askers\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(project.folder / "site")
        patch.setenv("PYTHONPATH", str(project.folder / "site"))
        for own, helped in ((1, 1), (2, 1), (2, 2)):  # Each edit keeps the size, and may fall within one second.
            source = asker(f"{own} + amounts.MORE", name="installed-asker")
            project.write("site/askers/__init__.py", "import amounts" + source)
            project.write("site/amounts.py", f"MORE = {helped}")
            assert most_queries(project.agreed(attacks=["installed-asker"])) == own + helped
    for client in project.workspaces:
        with pytest.raises(QuintainError, match="unknown attack"):
            client.plan(project.file(attacks=["installed-asker"]))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import argparse\nargparse.ArgumentParser().parse_args()", "reads the command line"),
        ("sys.exit(0)", r"calls sys\.exit"),
    ],
)
def test_a_script_is_refused_by_name(project, source, cause):
    path = project.model(source)
    for client in project.workspaces:
        with pytest.raises(QuintainError, match=f"{path} {cause} when it is imported"):
            client.run(project.file())


def test_code_that_prints_and_keeps_a_log_runs_and_is_cached(inline_project, capsys):
    project = inline_project
    project.model("print('hello')\n(HERE / 'logs').mkdir(exist_ok=True)\nprint(1, file=open(HERE / 'logs/a.txt', 'a'))")
    project.workspaces[0].plan(project.file())
    assert capsys.readouterr().out == ""
    assert project.is_good() and project.is_cached()
    assert (project.folder / "logs/a.txt").read_text().startswith("1\n1\n")

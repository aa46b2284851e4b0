"""Damage to the store, `fresh`, the reasons that `plan` gives, and random histories."""

import io
import json
import os
import random
import re

import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from engine_kit import bowl_search, quintain
from PIL import Image
from toy_project import BAD, GOOD, asker

from quintain.core.errors import QuintainError
from quintain.db.campaigns import rows
from quintain.db.schema import cache, campaigns, steps


def stored(client, name):
    return client.settings.home / "artifacts/objects" / name[:2] / name


def steps_of(client, handle):
    return rows(client.database, sa.select(steps).filter_by(campaign_id=handle.id).order_by(steps.c.position))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 5])


def rot(path):
    """One byte changes, and neither the size nor the time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_images(project, toy, count=20):
    """A folder of classes, and a table that lists it."""
    lines = ["path,label"]
    for number, row in enumerate(pq.read_table(toy / "test.parquet").to_pylist()[:count]):
        (path := project.folder / f"images/{row['label']}/p{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.open(io.BytesIO(row["image"]["bytes"])).save(path)
        lines.append(f"images/{row['label']}/p{number}.png,{row['label']}")
    return project.write("list.csv", "\n".join(lines))


@pytest.mark.parametrize(("data", "damage"), [("list.csv", cut), ("test.parquet", rot)])
def test_a_damaged_copy_of_the_data_is_shipped_again(project, toy, data, damage):
    project.model()
    write_images(project, toy)
    pq.write_table(pq.read_table(toy / "test.parquet")[:20], project.folder / "test.parquet")
    project.agreed(data={"test": data})
    for client in project.workspaces:
        damage(stored(client, client.artifacts.put((project.folder / data).read_bytes())))
    assert len(project.agreed(data={"test": data}, seed=1)) == 20
    assert all(f"{data} was missing or damaged, and has been shipped again" in log for log in project.logs())


@pytest.mark.parametrize(("output", "damage"), [("summary", cut), ("samples", os.unlink)])
def test_a_damaged_result_is_computed_again(project, output, damage):
    project.model(built=3 + len(output) + len(damage.__name__))
    project.agreed()
    for client in project.workspaces:
        names = {step["outputs"].get(output) for step in steps_of(client, project.last[client])} - {None}
        [damage(stored(client, name)) for name in names]
        assert "missing or damaged" in client.plan(project.file())["reasons"][0]["why"]
    project.agreed()
    assert all("missing or damaged, and is computed again" in log for log in project.logs())


def test_damage_that_only_reading_shows_is_repaired_while_the_campaign_runs(project):
    project.model(built=17)
    project.agreed()
    for client in project.workspaces:
        [shard] = [step for step in steps_of(client, project.last[client]) if "samples" in step["outputs"]]
        rot(stored(client, shard["outputs"]["samples"]))
    project.agreed(attacks=["square", "simba"])  # The worst case reads it.
    assert all("missing or damaged, and is computed again" in log for log in project.logs())


def test_reading_a_damaged_result_says_how_to_restore_it(inline_project):
    project, [client] = inline_project, inline_project.workspaces
    project.model()
    before, first = project.rows(client), project.last[client]
    [shard] = [step for step in steps_of(client, first) if "samples" in step["outputs"]]
    rot(stored(client, shard["outputs"]["samples"]))
    with pytest.raises(QuintainError, match=r"does not match its hash\. Running its campaign again restores it"):
        first.results(samples=True)
    project.rows(client)
    assert first.results(samples=True).drop_columns("campaign").to_pylist() == before


def test_documents_in_an_image_folder_rerun_nothing_but_a_table_of_labels_does(inline_project, toy):
    project, data = inline_project, {"data": {"test": "images"}}
    project.model()
    table = write_images(project, toy)
    project.agreed(**data)
    for name in ("README.md", "README.txt", "notes.txt", "0/sources.pdf"):
        project.write(f"images/{name}", "Taken in May.")
    assert project.is_cached(**data)
    for image in list(project.folder.glob("images/*/*.png")):
        image.rename(project.folder / "images" / image.name)
    labels = re.sub(r"images/\d/", "", table.read_text())
    project.write("images/labels.csv", labels)
    before = project.agreed(**data)
    project.write("images/labels.csv", labels.replace("p0.png,0", "p0.png,1"))
    assert project.agreed(**data) != before


def test_fresh_runs_every_step_and_replaces_what_was_cached(project):
    project.model(built=19)
    project.agreed()
    for client in project.workspaces:
        handle = (
            client.submit(project.file(), fresh=True)
            if client.cluster.supervisor()
            else client.run(project.file(), fresh=True)
        )
        assert client.wait(handle.id)["state"] == "done"
        ran = steps_of(client, handle)
        assert {step["attempts"] for step in ran} == {1}
        kept = rows(
            client.database, sa.select(cache.c.provenance).where(cache.c.key.in_([step["key"] for step in ran]))
        )
        assert [row["provenance"]["submission"] for row in kept] == [ran[0]["provenance"]["submission"]] * len(ran)


@pytest.mark.slow
def test_a_fresh_search_inherits_no_trial_and_no_step(inline_project):
    [client], search = inline_project.workspaces, bowl_search(trials=2)

    def steps_run(**options):
        own = campaigns.c.search_id == client.search(search, **options).id
        ran = sa.select(steps.c.key).join(campaigns).where(own, steps.c.attempts > 0)
        return {row["key"] for row in rows(client.database, ran)}

    assert steps_run() == steps_run(fresh=True) != set()


@pytest.mark.slow
def test_the_command_line_has_fresh_and_keeps_a_models_prints_out_of_its_json(inline_project):
    project, [client] = inline_project, inline_project.workspaces
    project.model("print('hello')", answered="(print('asked') or 1)")
    project.rows(client)
    done = quintain("run", project.file(), "--fresh", "--inline", "--json", home=client.settings.home)
    assert "0 came from the cache" in str(client.logs(json.loads(done.stdout)[0]["campaign"])["message"].to_pylist())


def test_plan_says_why_a_near_step_is_not_cached(inline_project, monkeypatch):
    project, [client] = inline_project, inline_project.workspaces
    project.model("import ops", built="ops.SIGN * int(os.getenv('SIGN', 1))")
    project.write("ops.py", "SIGN = 1")
    project.rows(client)

    def why(**keys):
        return " ".join(reason["why"] for reason in client.plan(project.file(**keys))["reasons"])

    assert why() == ""
    assert why(threat={"eps": 0.05, "budget": 4}) == "threat.eps was 0.04 and is 0.05"
    project.write("ops.py", "SIGN = 2")
    monkeypatch.setenv("SIGN", "12345")
    assert why().startswith("ops.py changed; the variable SIGN changed") and "12345" not in why()


def test_after_random_edits_cached_rows_are_those_of_a_new_workspace(project, toy, monkeypatch):
    rng, keys = random.Random(0), {"plugins": ["attack/asker.py"], "attacks": ["square", "asker"]}
    table = pq.read_table(toy / "test.parquet")
    answered = "__import__('ops').SIGN * int(os.environ['SI' + 'GN']) * (-1) ** (HERE / f'flip{1}').exists()"
    built = "json.loads((HERE / 'configs' / f'm{1}.json').read_text())"

    def damage():
        for client in (client for client in project.workspaces if client in project.last):
            names = [name for step in steps_of(client, project.last[client]) for name in step["outputs"].values()]
            if (path := stored(client, rng.choice(names))).exists():
                rng.choice([cut, os.unlink])(path)
        copies = sorted(project.workspaces[0].settings.home.glob("inputs/*/code-*/**/*.*"))
        for path in rng.sample(copies := [path for path in copies if path.is_file()], min(2, len(copies))):
            rng.choice([cut, os.unlink])(path)

    def sign():
        return rng.choice([GOOD, BAD])

    edits = [
        lambda: project.model(f"# {rng.random()}", built=f"{built} * {sign()}", answered=answered),
        lambda: project.write("ops.py", f"SIGN = {sign()}"),
        lambda: project.write("configs/m1.json", str(sign())),
        lambda: project.write("flip1", "") if sign() == BAD else (project.folder / "flip1").unlink(missing_ok=True),
        lambda: monkeypatch.setenv("SIGN", str(sign())),
        lambda: project.write("attack/asker.py", asker(f"ops.N + {rng.randrange(2)}", "import ops")),
        lambda: project.write("attack/ops.py", f"N = {rng.randrange(1, 3)}"),
        lambda: pq.write_table(table.slice(rng.randrange(2), 8), project.folder / "test.parquet"),
        lambda: keys.update(seed=rng.randrange(2), data={"test": "test.parquet"}),
        damage,
    ]
    for edit in edits:
        edit()
    seen = set()
    for _ in range(8):
        seen.add(json.dumps(project.agreed(**keys), default=str))
        for edit in rng.sample(edits, 3):
            edit()
    assert len(seen) > 2

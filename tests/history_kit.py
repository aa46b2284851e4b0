"""Finished campaigns with chosen scores, stored as a supervisor stores them, and without running anything."""

import json

import pyarrow as pa
from engine_kit import plan
from typer.testing import CliRunner

from quintain.core import metrics
from quintain.core.files import digest
from quintain.core.summary import Curve, Summary
from quintain.core.work import StepResult
from quintain.db import campaigns, schema
from quintain.db.leases import Lease
from quintain.db.queue import Changes, Queue
from quintain.jobs.cli import app

HOSTILE = '=1+1 <img src=x onerror="window.owned=1"><b>\'; DROP TABLE cells; --</b></script> $x_1$ 100% | \\ é'
DIGITS = {"manifest": "a" * 64, "origin": "/digits"}


def held(count, of=100):
    """Scores in which the first `count` samples held."""
    return [1.0] * count + [0.0] * (of - count)


def adapted(results, attack, defense):
    """A label says whether its attack is adaptive, and a worst case is if any of its attacks is."""
    attacks = [each[0] for each in results if each[1] == defense] if attack == "worst-case" else [attack]
    return any("adaptive" in each for each in attacks)


def store(
    client,
    results,
    name="study",
    victim="cnn",
    eps=8 / 255,
    when=None,
    pictures=(),
    state=None,
    data_name="../digits/test.npz",
    doubts=None,
    limits=(),
    **settings,
):
    """`results` maps (attack, defense), perhaps with a mapping's items after them, to scores, an error or None.

    An attack whose label has `wide` has a radius of its own.
    `doubts` are by attack, and `limits` are more keys of the threat.
    """
    campaign, steps, cells, changes = campaigns.new_id(), {}, [], Changes()
    for number, ((attack, defense, *conditions), scores) in enumerate(results.items()):
        shard, summary = (digest([name, attack, defense, conditions, scores, part]) for part in ("shard", "summary"))
        steps |= {shard: [], summary: [shard]}
        threat = {"norm": "linf", "eps": dict(conditions).get("eps", eps), **dict(limits)}
        params = {"victim": {"name": "factory", "file": victim}, "defense": {"name": defense.partition("(")[0]}}
        own = {"eps": 16 / 255} if "wide" in attack else {}
        cells.append(
            {
                "coordinates": {"victim": victim, "attack": attack, "defense": defense, **dict(conditions)},
                "knowledge": "adaptive" if adapted(results, attack, defense) else "oblivious",
                "params": {**params, "threat": threat | own, **({"own_threat": own} if own else {})},
                "summary_key": summary,
                "sample_keys": [] if attack == "worst-case" else [shard],
            }
        )
        if isinstance(scores, str):
            changes.cells.append((campaign, number, scores))
        elif scores is not None:
            outputs = _outputs(scores, pictures, [attack] if attack == HOSTILE else [])
            found = json.loads(outputs[1]["summary"]) | {"doubts": (doubts or {}).get(attack, [])}
            for key, output in zip((shard, summary), outputs, strict=True):
                stored = {name: client.artifacts.put(content) for name, content in output.items()}
                changes.steps.append(
                    (campaign, key, 1, StepResult(stored, 1.0, {"node": "n1", "device": "cpu"}, found))
                )
            changes.cells.append((campaign, number, found))

    planned = plan(steps)
    planned.resolved[0].update({"data": {"test": DIGITS, "limit": 100}, **settings})
    campaigns.enqueue(
        client.database,
        campaign,
        planned.replace(name=name, cells=cells, document={"data": {"test": data_name}}),
        "cluster",
    )
    queue = Queue(Lease.take(client.database, "cluster", "test"))
    queue.admit(campaign)
    state = state or ("failed" if any(isinstance(scores, str) for scores in results.values()) else "done")
    changes.campaigns[campaign] = {"progress": 0.5} if state == "running" else {"state": state, "progress": 1}
    queue.commit(changes)
    queue.lease.release()
    if when:
        with client.database.write() as connection:
            connection.execute(schema.campaigns.update().filter_by(id=campaign).values(submitted_at=when))
    return campaign


def _outputs(scores, pictures, warnings):
    samples = list(range(len(scores)))
    rows = {"sample": samples, "outcome": ["failure" if score else "success" for score in scores], "queries": samples}
    kept = int(sum(scores))
    found = [metrics.rate("clean_accuracy", 99, 100), metrics.rate("robust_accuracy", kept, len(scores))]
    curve = Curve(name="success_by_queries", x_label="queries", x=[1, 100], y=[0, 1 - kept / len(scores)])
    summary = Summary(metrics=found, curves=[curve], warnings=warnings)
    return {"samples": pa.table(rows)}, summary.output(
        pa.table({"sample": samples, "robust_accuracy": scores}), pictures
    )


def cli(client, *words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), env=client.settings.environment(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result

"""Reading a campaign's results, whole or so far."""

import functools
from collections.abc import Container, Iterator

import pyarrow as pa
import sqlalchemy as sa

from quintain.core import doubts, stored_examples
from quintain.core.work import Json, Outputs
from quintain.db.artifacts import Artifacts
from quintain.db.campaigns import rows
from quintain.db.database import Database
from quintain.db.schema import ESTIMATE, cells, metrics, steps


def cells_of(database: Database, campaign: str) -> list[Json]:
    """Each cell with its state, warnings, curves and `metrics`."""
    found = rows(database, sa.select(cells).where(cells.c.campaign_id == campaign).order_by(cells.c.cell))
    for cell in found:
        cell["metrics"] = []
    query = sa.select(*metrics.c["cell", *ESTIMATE, "unit", "better"]).where(metrics.c.campaign_id == campaign)
    for row in rows(database, query.order_by(metrics.c.cell, metrics.c.position)):
        found[row.pop("cell")]["metrics"].append(row)
    return found


def metric_rows(database: Database, campaign: str) -> list[Json]:
    return [
        {"campaign": campaign, **cell["coordinates"], "knowledge": cell["knowledge"]}
        | {key: metric[key] for key in ESTIMATE}
        | {"doubts": doubts.about(metric["metric"], cell["doubts"])}
        for cell in cells_of(database, campaign)
        for metric in cell["metrics"]
    ]


def units(database: Database, campaigns: list[str]) -> dict[str, str]:
    """The unit of each metric that some campaigns have."""
    query = sa.select(metrics.c.metric, metrics.c.unit).where(metrics.c.campaign_id.in_(campaigns)).distinct()
    return {row["metric"]: row["unit"] for row in rows(database, query)}


def summary_outputs(database: Database, campaign: str) -> dict[int, Outputs]:
    """The artifacts of each finished cell's summary, such as `scores` and `pictures`."""
    own = (steps.c.campaign_id == cells.c.campaign_id) & (steps.c.key == cells.c.summary_key)
    query = sa.select(cells.c.cell, steps.c.outputs).join(steps, own).where(cells.c.campaign_id == campaign)
    return {row["cell"]: row["outputs"] for row in rows(database, query.where(cells.c.state == "done"))}


def step_outputs(database: Database, campaign: str) -> dict[str, Outputs]:
    """The artifacts of each finished step."""
    done = sa.select(steps.c.key, steps.c.outputs).where(steps.c.campaign_id == campaign, steps.c.state == "done")
    return {row["key"]: row["outputs"] for row in rows(database, done)}


def shard_tables(database: Database, artifacts: Artifacts, campaign: str, output: str) -> Iterator[pa.Table]:
    """One named output of every finished shard, each behind its cell's coordinates."""
    outputs = step_outputs(database, campaign)
    for cell in cells_of(database, campaign):
        for key in cell["sample_keys"]:
            if output in outputs.get(key, ()):
                read = functools.partial(artifacts.output, outputs[key])
                table = stored_examples.read(read) if output == "examples" else read(output)
                for index, (name, value) in enumerate({"campaign": campaign, **cell["coordinates"]}.items()):
                    name = f"cell_{name}" if name in table.column_names else name  # As when `target` is swept.
                    table = table.add_column(index, name, pa.repeat(value, len(table)))
                yield table


def scores(
    database: Database, artifacts: Artifacts, campaign: str, only: Container[str] | None = None
) -> dict[str, dict[str, dict[int, float]]]:
    """By summary step and metric, the score of each sample that counts."""
    summaries = sa.select(cells.c.summary_key).where(cells.c.campaign_id == campaign)
    query = sa.select(steps.c.key, steps.c.outputs).where(steps.c.campaign_id == campaign, steps.c.key.in_(summaries))
    found = {}
    for step in rows(database, query):
        if "scores" in (step["outputs"] or ()) and (only is None or step["key"] in only):
            columns = artifacts.table(step["outputs"]["scores"]).to_pydict()
            samples = columns.pop("sample")
            found[step["key"]] = {
                metric: {sample: value for sample, value in zip(samples, values, strict=True) if value is not None}
                for metric, values in columns.items()
            }
    return found

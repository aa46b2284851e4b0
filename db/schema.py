"""The tables. A change here needs a migration, and `REVISION` set to it."""

import sqlalchemy as sa

REVISION = "0002"

ACTIVE = ("queued", "running")
"""A campaign's states before it is `done`, `failed` or `cancelled`."""

SEARCH = "search"

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

_Json = sa.JSON(none_as_null=True)
_Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _campaign_id(primary_key: bool = False) -> sa.Column[str]:
    owner = sa.ForeignKey("campaigns.id", ondelete="CASCADE")
    return sa.Column("campaign_id", sa.Text, owner, nullable=False, primary_key=primary_key)


campaigns = sa.Table(
    "campaigns",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("family", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("queue", sa.Text, nullable=False),  # the lease under which it runs
    sa.Column("priority", sa.Integer, nullable=False),
    sa.Column("document", _Json, nullable=False),  # the file as written, after overrides
    sa.Column("resolved", _Json, nullable=False),  # a list: every setting, for each point of a sweep
    sa.Column("provenance", _Json, nullable=False),
    sa.Column("steps", sa.Integer, nullable=False),
    sa.Column("steps_done", sa.Integer, nullable=False),
    sa.Column("progress", sa.Double, nullable=False),
    sa.Column("eta", sa.Double),
    sa.Column("submitted_at", sa.DateTime, nullable=False),  # UTC, like every time here
    sa.Column("finished_at", sa.DateTime),
    sa.Column("mlflow_run", sa.Text),
    sa.Column("headline", sa.Text, nullable=False),  # the metric that reports lead with
    sa.Column("search_id", sa.Text, sa.ForeignKey("campaigns.id", ondelete="CASCADE"), index=True),
    sa.Column("findings", _Json),  # what a search found
    sa.Column("gate", sa.Text),  # passed, failed, or accepted by hand; null if no gate has judged it
    sa.Column("roles", _Json),  # a core.campaign.Roles; null for its defaults
)

# A search is a row of `campaigns` whose family is SEARCH. Each stage of each trial is a campaign that names it.
trials = sa.Table(
    "trials",
    metadata,
    _campaign_id(primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("params", _Json, nullable=False),
    sa.Column("state", sa.Text, nullable=False),  # running, complete, stopped or failed
    sa.Column("stages", _Json, nullable=False),  # a list of {size, campaign, values, feasible}; the last one counts
    sa.Column("error", sa.Text),
)

# A campaign's plan. Each row keeps its own copy of the result, so nothing later can change a campaign.
steps = sa.Table(
    "steps",
    metadata,
    _campaign_id(primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("job", _Json, nullable=False),  # spec, reads, models and needs
    sa.Column("state", sa.Text, nullable=False),  # pending, done or failed
    sa.Column("attempts", sa.Integer, nullable=False),  # 0 if it came from the cache
    sa.Column("outputs", _Json),
    sa.Column("flawed", sa.Boolean),
    sa.Column("seconds", sa.Double),
    sa.Column("provenance", _Json),
    sa.Column("error", sa.Text),
)

cache = sa.Table(
    "cache",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("outputs", _Json, nullable=False),
    sa.Column("summary", _Json),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("provenance", _Json, nullable=False),
)

cells = sa.Table(
    "cells",
    metadata,
    _campaign_id(primary_key=True),
    sa.Column("cell", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("coordinates", _Json, nullable=False),
    sa.Column("knowledge", sa.Text, nullable=False),
    sa.Column("params", _Json, nullable=False),
    sa.Column("summary_key", sa.Text, nullable=False),
    sa.Column("sample_keys", _Json, nullable=False),
    sa.Column("state", sa.Text, nullable=False),  # pending, done or failed
    sa.Column("warnings", _Json),
    sa.Column("doubts", _Json),  # why its figures may flatter the defender
    sa.Column("curves", _Json),
    sa.Column("error", sa.Text),
    sa.Column("mlflow_run", sa.Text),
)

metrics = sa.Table(
    "metrics",
    metadata,
    sa.Column("campaign_id", sa.Text, primary_key=True),
    sa.Column("cell", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("metric", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("value", sa.Double),
    sa.Column("low", sa.Double),
    sa.Column("high", sa.Double),
    sa.Column("n", sa.BigInteger, nullable=False),
    sa.Column("unit", sa.Text, nullable=False, server_default="number"),
    sa.Column("better", sa.Text),
    sa.ForeignKeyConstraint(["campaign_id", "cell"], ["cells.campaign_id", "cells.cell"], ondelete="CASCADE"),
)

ESTIMATE = ("metric", "value", "low", "high", "n")
"""The keys that a metric gives to a row of results."""

logs = sa.Table(
    "logs",
    metadata,
    sa.Column("id", _Serial, primary_key=True),
    _campaign_id(),
    sa.Column("time", sa.DateTime, nullable=False),
    sa.Column("level", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Index(None, "campaign_id", "id"),
)

# What MLflow has yet to hear of: a cell, or with `cell` null the campaign itself.
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("id", _Serial, primary_key=True),
    _campaign_id(),
    sa.Column("cell", sa.Integer),
    sa.Column("error", sa.Text),  # of the last try; empty once one has begun
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("epoch", sa.BigInteger, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),  # seconds, on the database's clock
    sa.Column("report", _Json),
)

# Campaign files that clients have asked the supervisor to check and plan.
requests = sa.Table(
    "requests",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("asked", sa.Double, nullable=False),
    sa.Column("question", _Json, nullable=False),
    sa.Column("reply", _Json),
)

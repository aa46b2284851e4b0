"""A metric's unit and direction, the roles of a campaign's coordinates, a cell's own threat and doubts, and gates.

Schema 0001 left these to be read from names. Rows that were stored under it get here what their names meant.
"""

import re
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ROLES = {
    "protocol": ["task", "data", "threat", "trials", "metric"],
    "incidental": ["data.train", "data.validation", "data.limit", "trials.count"],
    "threat": ["{norm}", "{eps}", "edit rate {edit_rate}", "· {budget} queries", "· target {target}"],
}
_STEGO = {**_ROLES, "victim": "detector", "attack": "embedder", "defense": None}
_FRACTIONS = {"rate", "accuracy", "precision", "recall", "f1"}
_HIGHER = {"accuracy", "precision", "recall", "f1", "map", "psnr", "ssim", "queries"}
_LOWER = {"success", "seen", "control", "false", "t", "rank", "ms", "milliseconds", "seconds", "overhead"}
_DOUBTFUL = ("ended in error", "may overstate robustness", "probably masked", "at a smaller eps", "a random search")
_NO_ADAPTIVE_ATTACK = "No adaptive attack is behind this figure, so it may overstate the defense."


def upgrade() -> None:
    op.add_column("campaigns", sa.Column("roles", sa.JSON(none_as_null=True)))
    op.add_column("campaigns", sa.Column("gate", sa.Text()))
    op.add_column("cells", sa.Column("doubts", sa.JSON(none_as_null=True)))
    op.add_column("metrics", sa.Column("unit", sa.Text(), nullable=False, server_default="number"))
    op.add_column("metrics", sa.Column("better", sa.Text()))

    campaigns = sa.table("campaigns", sa.column("family"), sa.column("roles", sa.JSON()))
    op.execute(campaigns.update().values(roles=_ROLES))
    op.execute(campaigns.update().where(campaigns.c.family == "stego").values(roles=_STEGO))
    metrics = sa.table("metrics", *map(sa.column, ("metric", "unit", "better")))
    names = op.get_bind().scalars(sa.select(metrics.c.metric).distinct()).all()
    for column, value, words in (
        ("unit", "fraction", _FRACTIONS),
        ("better", "higher", _HIGHER),
        ("better", "lower", _LOWER),
    ):
        chosen = [name for name in names if not words.isdisjoint(name.partition(" ")[0].split("_"))]
        op.execute(metrics.update().where(metrics.c.metric.in_(chosen)).values({column: value}))
    _mend_text()
    # Every headline was higher where it was better, whatever its name.
    op.execute(
        "UPDATE metrics SET better = 'higher' WHERE metric = (SELECT headline FROM campaigns WHERE id = campaign_id)"
    )
    _mark_cells()


def _mark_cells() -> None:
    connection = op.get_bind()
    campaigns = sa.table("campaigns", *map(sa.column, ("id", "family")), sa.column("resolved", sa.JSON()))
    texts = (sa.column(name, sa.JSON()) for name in ("coordinates", "params", "warnings", "doubts"))
    cells = sa.table("cells", *map(sa.column, ("campaign_id", "cell", "knowledge")), *texts)
    for campaign, family, resolved in connection.execute(sa.select(campaigns)).all():
        table = connection.execute(sa.select(cells).where(cells.c.campaign_id == campaign)).all()
        places = {frozenset(cell.coordinates.items()): cell for cell in table}
        for cell in table:
            changes: dict[str, Any] = {}
            if own := _own_threat(family, resolved[0], cell):
                changes["params"] = {**cell.params, "threat": cell.params["threat"] | own, "own_threat": own}
            if doubts := _doubts(cell, places):
                changes["doubts"] = doubts
            if changes:
                connection.execute(cells.update().filter_by(campaign_id=campaign, cell=cell.cell).values(changes))


def _doubts(cell: sa.Row[Any], places: dict[frozenset[Any], sa.Row[Any]]) -> list[str]:
    """Among its warnings, and for a worst case among those of its attacks."""
    place = cell.coordinates
    members = (places.get(frozenset((place | {"attack": name}).items())) for name in cell.params.get("attacks", ()))
    warnings = (text for each in (cell, *members) if each for text in each.warnings or ())
    found = list(dict.fromkeys(text for text in warnings if any(part in text for part in _DOUBTFUL)))
    methods = (cell.params.get(key, {}).get("name", place.get(key, "none")) for key in ("attack", "defense"))
    return found + [_NO_ADAPTIVE_ATTACK] * (cell.knowledge != "adaptive" and "none" not in methods)


def _own_threat(family: str, settings: dict[str, Any], cell: sa.Row[Any]) -> dict[str, Any]:
    attack = cell.params.get("attack", {})
    if family == "retrieval":
        return {"eps": None} if attack.get("bounded") is False else {}
    if family != "blackbox" or attack.get("name") == "none":
        return {}
    # A swept key of the campaign's threat is among the coordinates, perhaps as text.
    threat, campaign = cell.params["threat"], settings["threat"][0] | cell.coordinates
    keys = ("norm", "eps", "target")
    return {key: threat[key] for key in keys if str(threat[key]).lower() != str(campaign[key]).lower()}


def _mend_text() -> None:
    """PostgreSQL stores JSON that holds a NUL, and then fails every query that looks inside it."""
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        query = sa.text(r"SELECT id, CAST(resolved AS text) FROM campaigns WHERE strpos(resolved::text, '\u0000') > 0")
        for campaign, text in connection.execute(query).all():
            mended = re.sub(r"\\(u0000|.)", lambda escape: r"\ufffd" if escape[1] == "u0000" else escape[0], text)
            update = sa.text("UPDATE campaigns SET resolved = CAST(:mended AS json) WHERE id = :campaign")
            connection.execute(update, {"mended": mended, "campaign": campaign})

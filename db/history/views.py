"""Users' SQL. It runs in a private DuckDB over a copy of the stable views, and never reaches the database."""

import json
import re
import tempfile
from collections.abc import Iterable
from typing import Any

import duckdb
import pyarrow as pa
import sqlalchemy as sa

from quintain.core.campaign import PUBLIC_COORDINATES
from quintain.core.errors import QuintainError, suggest
from quintain.db import schema
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database

_PLACE = f"campaign, name, family, submitted_at, cell, {', '.join(PUBLIC_COORDINATES)}"
_COORDINATES = ", ".join(
    f"TRY_CAST(coordinates ->> '{key}' AS {'TEXT' if kind is str else 'DOUBLE'}) AS {key}"
    for key, kind in PUBLIC_COORDINATES.items()
)

# Each view, with the tables that it is made from.
VIEWS = {
    "campaigns": (
        ("campaigns",),
        """SELECT id AS campaign, name, family, state, coalesce((resolved::JSON -> '$[0].tags')::TEXT[], []) AS tags,
        headline, search_id AS search, submitted_at, finished_at, resolved::JSON -> 0 AS settings,
        provenance::JSON AS provenance, findings::JSON AS findings FROM _campaigns""",
    ),
    "cells": (
        ("campaigns", "cells"),
        f"""SELECT id AS campaign, name, family, submitted_at, cell, {_COORDINATES},
        coordinates::JSON AS coordinates, knowledge, search_id AS search, _cells.state, params::JSON AS settings,
        coalesce(warnings::JSON::TEXT[], []) AS warnings, error,
        coalesce(doubts::JSON::TEXT[], []) AS doubts FROM _cells JOIN _campaigns ON id = campaign_id""",
    ),
    "metrics": (
        ("campaigns", "cells", "metrics"),
        f"""SELECT {_PLACE}, coordinates, knowledge, search, metric, value, low, high, n,
        if(starts_with(metric, 'clean_'), [], doubts) AS doubts
        FROM cells JOIN (SELECT campaign_id AS campaign, * FROM _metrics) USING (campaign, cell)""",
    ),
    "samples": (
        ("campaigns", "cells", "samples"),
        f"SELECT * FROM (SELECT {_PLACE}, coordinates, search FROM cells) JOIN _samples USING (campaign, cell)",
    ),
    "trials": (
        ("trials",),
        """SELECT campaign_id AS search, number, state, params::JSON AS params,
        stages ->> '$[#-1].campaign' AS campaign,
        (stages ->> '$[#-1].size')::BIGINT AS size, stages::JSON -> '$[#-1].values' AS measured,
        (stages ->> '$[#-1].feasible')::BOOLEAN AS feasible, error FROM _trials""",
    ),
    "steps": (
        ("steps",),
        """SELECT campaign_id AS campaign, title, state, state = 'done' AND attempts = 0 AS cached, attempts, seconds,
        provenance ->> 'node' AS node, provenance ->> 'device' AS device, error FROM _steps""",
    ),
}

_UNREAD = {"document", "curves", "job", "outputs", "sample_keys"}
_TYPES = {sa.Integer: pa.int64(), sa.Double: pa.float64(), sa.DateTime: pa.timestamp("us"), sa.Boolean: pa.bool_()}
_SAMPLES = {"sample": pa.int64(), "outcome": pa.string(), "queries": pa.int64(), "distance": pa.float64()}


def query(database: Database, artifacts: Artifacts, sql: str, parameters: Any = None) -> pa.Table:
    """The answer to one SELECT. `parameters` fills its `?` or `$name` marks."""
    sealed = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with tempfile.TemporaryDirectory() as spill, duckdb.connect(config={**sealed, "temp_directory": spill}) as engine:
        engine.execute("SET TimeZone = 'UTC'; SET python_enable_replacements = false; SET enable_progress_bar = false")
        engine.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            statements = engine.extract_statements(sql)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise QuintainError("`query` takes one SELECT, and cannot change anything.")
            words = set(re.findall(r"\w+", sql.lower()))
            # Only the views that the text may refer to are copied.
            asked = VIEWS.keys() if words & {"show", "information_schema"} else words & VIEWS.keys()
            _create(engine, database, artifacts, {table for view in asked for table in VIEWS[view][0]})
            return _plain(engine.sql(sql, params=parameters).to_arrow_table())
        except duckdb.Error as error:
            if missing := re.search(r"Table with name \"?(\w+)\"? does not exist", str(error)):
                raise QuintainError(f"There is no view '{missing[1]}'. {suggest(missing[1], VIEWS)}") from None
            raise QuintainError(str(error)) from None


def _create(engine: duckdb.DuckDBPyConnection, database: Database, artifacts: Artifacts, tables: set[str]) -> None:
    for name in tables:
        engine.register(f"_{name}", _samples(database, artifacts) if name == "samples" else _copy(database, name))
    for view, (sources, definition) in VIEWS.items():
        if tables.issuperset(sources):
            engine.execute(f"CREATE VIEW {view} AS {definition}")


def _copy(database: Database, name: str) -> pa.Table:
    columns = [column for column in schema.metadata.tables[name].c if column.name not in _UNREAD]
    selected = (sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column for column in columns)
    with database.read() as connection:
        found = connection.execute(sa.select(*selected)).all()
    values: Iterable[Any] = zip(*found, strict=True) if found else [()] * len(columns)
    kinds = (next((t for sql, t in _TYPES.items() if isinstance(c.type, sql)), pa.string()) for c in columns)
    return pa.table(list(map(pa.array, values, kinds)), [column.name for column in columns])


def _samples(database: Database, artifacts: Artifacts) -> Any:
    """Every finished shard's rows, left in their files. A test on `campaign` or `cell` skips the other files."""
    from pyarrow import dataset

    steps, cells = schema.steps.c, schema.cells.c
    done = sa.select(steps.campaign_id, steps.key, steps.outputs["samples"].as_string()).where(steps.state == "done")
    with database.read() as connection:
        stored = {(campaign, key): name for campaign, key, name in connection.execute(done).all() if name}
        texts = (sa.cast(column, sa.Text) for column in cells["coordinates", "sample_keys"])
        table = connection.execute(sa.select(cells.campaign_id, cells.cell, *texts)).all()
    names, places, examples = [], [], {}
    for campaign, cell, coordinates, keys in table:
        if own := [stored[campaign, key] for key in json.loads(keys) if (campaign, key) in stored]:
            names += own
            places += [(dataset.field("campaign") == campaign) & (dataset.field("cell") == cell)] * len(own)
            # Opening every file would take seconds. Columns differ only with the method or the campaign's settings.
            examples[campaign] = examples[coordinates] = own[0]

    kinds = {"campaign": pa.string(), "cell": pa.int64(), **_SAMPLES}
    for column in (column for name in set(examples.values()) for column in artifacts.columns(name)):
        if kinds.setdefault(column.name, column.type) != column.type:
            kinds[column.name] = _common(kinds[column.name], column.type)
    order = [*list(kinds)[:6], *sorted(list(kinds)[6:])]
    return artifacts.dataset(names, pa.schema({name: kinds[name] for name in order}), places)


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Families may give one name two types. Where no number holds both, text does."""
    try:
        schemas = [pa.schema({"": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _plain(table: pa.Table) -> pa.Table:
    """With ordinary numbers for DuckDB's decimals, seconds for its intervals, and a name of its own for each column."""
    columns: dict[str, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        while name in columns:
            name += "_"
        if pa.types.is_decimal(column.type):
            whole = not column.type.scale and all(abs(value or 0) < 2**63 for value in column.to_pylist())
            column = column.cast(pa.int64()) if whole else column.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_interval(column.type):
            spans = column.to_pylist()
            column = pa.array(
                [s and (30 * s.months + s.days) * 86400 + s.nanoseconds / 1e9 for s in spans], pa.float64()
            )
        columns[name] = column
    return pa.table(columns)

"""The client's verbs for past campaigns. None of them needs Ray or torch."""

import functools
import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from quintain.core.errors import QuintainError, redact
from quintain.core.work import Json
from quintain.db import cleanup
from quintain.db.artifacts import Artifacts
from quintain.db.campaigns import rows
from quintain.db.database import Database
from quintain.db.schema import ESTIMATE, SEARCH, campaigns
from quintain.jobs import export
from quintain.jobs.settings import Settings

COLUMNS = ("campaign", "name", "family", "tags", "submitted_at", "knowledge", *ESTIMATE, "doubts")


class History:
    settings: Settings
    database: Database

    @functools.cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.settings.artifacts)

    def history(self, limit: int | None = None, **filters: Any) -> pa.Table:
        """The metrics of past cells, newest first. `limit` counts cells.

        The filters are `family`, `name`, `victim`, `attack`, `defense`, `where` (such as `"threat.eps<=8/255"`),
        `tag`, `since`, `until`, `metric`, `data`, `threat`, `strongest`, `best` and `trials`, as on the command line.
        """
        from quintain.db.history import lookup

        chosen = lookup.Filter(**filters)
        found = lookup.find_cells(self.database, chosen)[:limit]
        return export.table_of(lookup.metric_rows(found, chosen.metric), COLUMNS)

    def compare(
        self,
        a: str,
        b: str,
        in_a: Sequence[str] = (),
        in_b: Sequence[str] = (),
        tolerance: float = 0,
        metric: str | None = None,
    ) -> pa.Table:
        """B − A for each metric of each cell that both have. It warns where the data or the threat differ.

        The headline, and `metric`, are judged `better` or `worse`, and may fall by `tolerance`.
        """
        from quintain.db.history.comparison import compare

        found = compare(self.database, self.artifacts, a, b, in_a, in_b, tolerance, metric)
        for warning in found.warnings:
            warnings.warn(warning, stacklevel=2)
        return export.table_of(
            found.rows, ("metric", "a", "b", "value", "low", "high", "n", "paired", "verdict", "doubts")
        )

    def verdicts(self, campaign: str) -> list[str]:
        """A plain sentence on each defender, under each threat and condition."""
        from quintain.db.history import conclusions, records, verdicts

        found = verdicts.verdicts(records.records(self.database, campaigns.c.id == self._id(campaign)))
        return [each.sentence for each in conclusions.conclude(self.database, self.artifacts, found).values()]

    def accept(self, campaign: str) -> str:
        """Make a finished run the baseline of the regression gate, and return its id."""
        from quintain.db.history.gate import accept

        return accept(self.database, campaign)

    def query(self, sql: str, parameters: Any = None) -> pa.Table:
        """One SELECT over the stable views. `parameters` fills its `?` or `$name` marks."""
        from quintain.db.history.views import query

        return query(self.database, self.artifacts, sql, parameters)

    def export(self, campaign: str, as_written: bool = False) -> Json:
        """A campaign that `run` takes, with every setting and the stored inputs. Of a search, its winner's."""
        from quintain.jobs.planning.rerun import resolved_file

        chosen = campaigns.c.id == self._id(campaign)
        [row] = rows(self.database, sa.select(*campaigns.c["family", "document", "resolved", "findings"]).where(chosen))
        if as_written:
            return dict(row["document"])
        if row["family"] != SEARCH:
            return resolved_file(row["document"], row["resolved"])
        if not (row["findings"] or {}).get("campaign"):
            raise QuintainError(f"The search {campaign} has no winner.")
        return dict(row["findings"]["campaign"])

    def report(self, campaign: str, path: str | os.PathLike[str], against: str | None = None) -> None:
        """Write a campaign's page as one HTML file, or the page that sets it beside the campaign `against`."""
        from quintain.dashboards.pages import Dashboard
        from quintain.dashboards.report import report

        Path(path).write_text(report(Dashboard(self.database, self.artifacts), campaign, against), encoding="utf-8")

    def delete(self, *ids: str) -> int:
        """Delete campaigns that have ended, and return how many went. `collect` then frees their files."""
        return self.database.using_reserve(lambda: cleanup.delete(self.database, list(map(self._id, ids))))

    def collect(self, dry_run: bool = False, grace: float = cleanup.GRACE, alone: bool = False) -> Json:
        """Remove the artifacts that no campaign refers to. `alone` vouches that no other database uses the store."""
        for file, other in self.artifacts.enrolled():
            if file.base_name == self.settings.store_id:
                continue
            if not alone:
                raise QuintainError(
                    f"{self.artifacts.shown} also holds the artifacts of {other}, which would be lost. "
                    "If that database is gone, or is this one at another address, add --alone."
                )
            if not dry_run:
                self._enrol()
                self.artifacts.remove(file)
        freed = self.database.using_reserve(lambda: cleanup.collect(self.database, self.artifacts, dry_run, grace))
        removed = set(() if dry_run else freed.removed)
        for unpacked in self.settings.home.glob("inputs/*/*-*"):
            if unpacked.name.rpartition("-")[2] in removed:
                shutil.rmtree(unpacked, ignore_errors=True)
        return {**vars(freed), "removed": len(freed.removed)}

    def _id(self, campaign: str) -> str:
        from quintain.db.history.records import resolve

        return resolve(self.database, campaign)

    def _enrol(self) -> None:
        self.artifacts.enrol(self.settings.store_id, redact(self.settings.db_url))

"""What `evaluate` returns."""

import dataclasses
import functools
import html
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from torch import Tensor

from quintain.core.errors import QuintainError, suggest
from quintain.core.spec import read_fraction
from quintain.core.steps import Array
from quintain.core.work import Json
from quintain.db import results, schema
from quintain.db.campaigns import why_stopped
from quintain.db.history import formatting
from quintain.db.history.records import Record, records
from quintain.db.history.verdicts import Verdict, verdicts
from quintain.jobs.client import Client
from quintain.jobs.output import examples
from quintain.tasks.images.data.in_memory import LabelledImages

_SHOWN = ("clean_accuracy", "robust_accuracy", "success_rate")


@dataclass(frozen=True, repr=False)
class Estimate:
    """A metric with its 95% interval, over `n` samples."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    unit: str | None
    doubts: tuple[str, ...]
    """Why it may flatter the defender."""

    def __repr__(self) -> str:
        return f"{formatting.figure(vars(self))} n={self.n}{', in doubt' * bool(self.doubts)}"


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """Each metric of the worst case over the attacks is an attribute, such as `robust_accuracy`."""

    id: str
    """The campaign's id in the history."""
    notes: tuple[str, ...]
    """Choices that were made for the user."""
    _client: Client
    _images: LabelledImages
    _records: tuple[Record, ...]

    @classmethod
    def of(cls, client: Client, campaign: str, images: LabelledImages, notes: list[str]) -> "Evaluation":
        """It raises if nothing was measured."""
        logged = [line["message"] for line in client.logs(campaign).to_pylist() if line["level"] == "note"]
        found = records(client.database, schema.campaigns.c.id == campaign)
        result = cls(campaign, (*notes, *logged), client, images, tuple(found))
        if not any(verdict.lead for verdict in verdicts(found)):
            why = why_stopped(client.database, campaign)
            raise QuintainError("\n".join(result.errors) or why or f"{campaign} was cancelled.")
        return result

    def select(self, **coordinates: object) -> "Evaluation":
        """The part of the result with these coordinates, such as `defense="sat"`, `attack="pgd"` or `eps=4 / 255`."""
        kept = self._records
        for key, wanted in coordinates.items():
            known = {record.coordinates.get(key) for record in kept}
            if not (kept := tuple(each for each in kept if each.coordinates.get(key) == read_fraction(wanted))):
                choices = self._records[0].coordinates if known == {None} else map(str, known)
                raise QuintainError(f"No cell has {key}={wanted!r}. {suggest('', choices)}")
        if all(record.is_worst_case for record in kept):  # Its examples and its rows are those of its attacks.
            kept = tuple(cell for each in verdicts(self._records) if each.lead in kept for cell in each.cells)
        return dataclasses.replace(self, _records=kept)

    def __getattr__(self, name: str) -> Estimate:
        if name.startswith("_") or not any(name in record.metrics for record in self._records):
            known = [] if name.startswith("_") else self._metric_names
            raise AttributeError(f"The result has no '{name}'. {suggest(name, known)}")
        lead = self._verdict.lead
        if not lead or name not in lead.metrics:
            raise QuintainError(f"Only some attacks have {name}. Choose one with `select(attack=…)`.")
        return _estimate(lead, name, self._verdict.doubts)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._metric_names]

    @functools.cached_property
    def adversarial(self) -> Tensor | Array:
        """Like `x`, with the nearest successful example of any attack in place of each image that has one."""
        outputs = results.step_outputs(self._client.database, self.id)
        nearest: dict[int, tuple[float, Array]] = {}
        for cell in self._verdict.attacks:
            for row, image in examples.successes(self._client.artifacts, outputs, self._cells[cell.cell]):
                if row["distance"] < nearest.get(row["sample"], (np.inf,))[0]:
                    nearest[row["sample"]] = row["distance"], image
        return self._images.replaced({sample: image for sample, (_, image) in nearest.items()})

    @property
    def clean(self) -> Tensor | Array:
        """`x` in the form of `adversarial`. Of a data set or a loader, the images that were taken, in that order."""
        return self._images.replaced({})

    @property
    def samples(self) -> pa.Table:
        """A row for each image and attack. `sample` is the image's place in `adversarial`."""
        table = self._selected(self._client.results(self.id, samples=True))
        places = pa.array(self._images.rows[table["sample"].to_numpy()])
        return table.set_column(table.column_names.index("sample"), "sample", places)

    @property
    def metrics(self) -> pa.Table:
        """Every metric of every cell, as `quintain results` gives them."""
        return self._selected(self._client.results(self.id))

    @property
    def errors(self) -> list[str]:
        """Why cells failed."""
        return list(dict.fromkeys(filter(None, (self._cells[record.cell]["error"] for record in self._records))))

    @property
    def doubts(self) -> list[str]:
        """Why a robust accuracy may be too high."""
        return list(dict.fromkeys(doubt for verdict in verdicts(self._records) for doubt in verdict.doubts))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for record in self._records for warning in record.warnings))

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, *self._remarks()])

    def _repr_html_(self) -> str:
        head, *body = ([html.escape(text) for text in row] for row in self._table())
        rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
        remarks = "".join(f"<p>{html.escape(text)}</p>" for text in self._remarks())
        return f"<table><thead><tr><th>{'</th><th>'.join(head)}</th></tr></thead><tbody>{rows}</tbody></table>{remarks}"

    def _selected(self, table: pa.Table) -> pa.Table:
        wanted = {tuple(record.coordinates.values()) for record in self._records}
        places = zip(*(table[key].to_pylist() for key in self._records[0].coordinates), strict=True)
        return table.filter(pa.array([place in wanted for place in places], pa.bool_()))

    def _table(self) -> list[list[str]]:
        rows = [
            [
                *map(formatting.text, record.coordinates.values()),
                record.knowledge,
                *(repr(_estimate(record, name, record.doubts)) if name in record.metrics else "-" for name in _SHOWN),
            ]
            for record in self._records
        ]
        return [[*self._records[0].coordinates, "attacker", *map(formatting.words, _SHOWN)], *rows]

    def _remarks(self) -> list[str]:
        marked = {"Failed": self.errors, "Doubt": self.doubts, **self._doubts_of_rows()}
        marked |= {"Warning": self.warnings, "Note": list(self.notes)}
        remarks = (f"{kind}: {text}" for kind, texts in marked.items() for text in texts)
        return [f"Campaign {self.id}. Brackets hold 95% intervals.", *remarks]

    def _doubts_of_rows(self) -> dict[str, list[str]]:
        """Those about single attacks that other attacks have answered, and so are no doubts about a worst case."""
        found: dict[str, list[str]] = {}
        for verdict in verdicts(self._records):
            for cell in verdict.attacks:
                own = found.setdefault(f"Doubt about {cell.attacker} alone", [])
                own += [doubt for doubt in cell.doubts if cell.score and doubt not in (*verdict.doubts, *own)]
        return found

    @functools.cached_property
    def _cells(self) -> list[Json]:
        return self._client.cells(self.id)

    @property
    def _metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for record in self._records for name in record.metrics))

    @property
    def _verdict(self) -> Verdict:
        """That under the threat of the call. An attack with a threat of its own counts only if it was selected."""
        found = verdicts(self._records)
        found = [each for each in found if not any(cell.own_threat for cell in each.cells)] or found
        if len(found) > 1:
            first, second = (each.cells[-1].coordinates for each in found[:2])
            key = next((key for key in first if key != "attack" and first[key] != second[key]), "attack")
            raise QuintainError(f"There is a result for each {key}. Choose one, as in `select({key}={first[key]!r})`.")
        return found[0]


def _estimate(record: Record, name: str, doubts: list[str]) -> Estimate:
    row, own = record.metrics[name], () if name.startswith("clean_") else tuple(doubts)
    return Estimate(row["value"], row["low"], row["high"], row["n"], row["unit"], own)

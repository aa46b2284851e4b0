"""Finding the doubts in per-sample rows, alike for one attack and for the worst case of several."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator

from quintain.core import metrics
from quintain.core.doubts import FAILS_UNDEFENDED, NOTHING_TO_TRY
from quintain.core.spec import Spec
from quintain.core.steps import Context, OptionalRef, Ref
from quintain.core.summary import Metric
from quintain.core.worst_case import Scores, worst_scores
from quintain.tasks.querying.outcomes import read_samples

_NEGLIGIBLE = 0.01
"""What touches no more than this share of the samples is only a warning."""
_ZERO_GRADIENT = "the attack met a gradient of zero"
_USELESS = "the attack broke nothing, even without the defense"
_ENDED_BY_ANOTHER = (_ZERO_GRADIENT, NOTHING_TO_TRY, _USELESS, FAILS_UNDEFENDED)
"""These say that an attack did not really try. They end where another, at least as well informed, did."""

OptionalRefs = Annotated[
    tuple[OptionalRef, ...], BeforeValidator(lambda refs: [vars(ref) if isinstance(ref, Ref) else ref for ref in refs])
]


class AttackRows(Spec):
    """Where one attack's per-sample rows are, and those that they are checked against."""

    shards: OptionalRefs = ()
    white_box: bool = False
    adaptive: bool = False
    budget: int = 1
    undefended: OptionalRefs = ()
    """The same attack on the victim without its defense, where the campaign has that."""
    same_labels: bool = False
    """Whether the defense changes no label, so that an example found without it is one behind it too."""
    smaller_eps: OptionalRefs = ()
    """The same attack at the next smaller radius, where the campaign sweeps it."""


Finished = tuple[AttackRows, pa.Table]


@dataclass
class Review:
    doubts: list[str]
    warnings: list[str]


def rows_of(context: Context, shards: Sequence[OptionalRef]) -> pa.Table | None:
    """The rows of those shards that finished, if any did."""
    finished = tuple(filter(context.has, shards))
    return read_samples(context, finished) if finished else None


def review(context: Context, attacks: Sequence[Finished]) -> Review:
    """Only samples that no attack broke can flatter the defender, so only they raise doubts."""
    tables = [table for _, table in attacks]
    broken, found = _broken(tables), Review([], [])
    tried: dict[int, list[tuple[AttackRows, str | None]]] = defaultdict(list)
    for attack, table in attacks:
        for sample, reason in _reasons(context, attack, table):
            if not broken[sample]:
                tried[sample].append((attack, reason))
    counts = Counter(reason for each in tried.values() for reason in _remaining(each))
    for reason, count in counts.most_common():
        serious = count > _NEGLIGIBLE * max(map(len, tables))
        (found.doubts if serious else found.warnings).append(
            f"On {_samples(count)} that held, {reason}. The figure may overstate robustness."
        )

    undefended = _broken(rows_of(context, attack.undefended) for attack, _ in attacks if attack.same_labels)
    changes = Counter(there - broken[sample] for sample, there in undefended.items() if sample in broken)
    # Luck is allowed one standard deviation, which is less than a comparison needs to call the defense better.
    if changes[1] - changes[-1] > (changes[1] + changes[-1]) ** 0.5:
        found.doubts.append(
            f"The defense changes no label, yet {_samples(changes[1])} that held behind it fell without it. "
            "It hides their examples from the attacks, and does not remove them."
        )

    black, white = (_success(table for attack, table in attacks if attack.white_box == side) for side in (False, True))
    if _clearly_above(black, white):
        found.doubts.append("Black-box attacks beat the white-box ones, so the gradients are probably masked.")
    if _clearly_above(_success(rows_of(context, attack.smaller_eps) for attack, _ in attacks), _success(tables)):
        found.doubts.append("Success is lower than at a smaller eps, so the attack is failing at this one.")
    if len(tables) == 1 and "note" in tables[0].column_names:
        notes = Counter(tables[0]["note"].drop_null().to_pylist())
        found.warnings += [f"On {_samples(count)}, {note}." for note, count in notes.most_common()]
    return found


def _reasons(context: Context, attack: AttackRows, table: pa.Table) -> Iterator[tuple[int, str | None]]:
    """Each sample on which the attack failed, and why that failure proves nothing, if it does not."""
    useless = _success([table]).value == 0 and _success([rows_of(context, attack.undefended)]).value == 0
    for row in table.to_pylist():
        if row["outcome"] == "failure":
            yield row["sample"], _reason(row) or (_USELESS if useless else None)


def _reason(row: dict[str, Any]) -> str | None:
    if row.get("doubt"):
        return str(row["doubt"])
    if not row["queries"] and not row["distance"]:
        return NOTHING_TO_TRY
    return _ZERO_GRADIENT if row.get("zero_gradient") else None


def _remaining(failures: list[tuple[AttackRows, str | None]]) -> list[str]:
    """The reasons to doubt one sample that no other attack on it has answered."""

    def answered(attack: AttackRows) -> bool:
        return any(
            not reason and other.white_box >= attack.white_box and other.adaptive >= attack.adaptive
            for other, reason in failures
        )

    left = (
        reason
        for attack, reason in failures
        if reason and not (reason.startswith(_ENDED_BY_ANOTHER) and answered(attack))
    )
    return list(dict.fromkeys(left))


def _broken(tables: Iterable[pa.Table | None]) -> Scores:
    columns = ((table["sample"].to_pylist(), table["outcome"].to_pylist()) for table in tables if table)
    scores = (
        {sample: float(end == "success") for sample, end in zip(*each, strict=True) if end in ("success", "failure")}
        for each in columns
    )
    return worst_scores(scores, higher_is_better=False)


def _success(tables: Iterable[pa.Table | None]) -> Metric:
    broken = _broken(tables)
    return metrics.rate("success_rate", int(sum(broken.values())), len(broken))


def _clearly_above(first: Metric, second: Metric) -> bool:
    return first.low is not None and second.value is not None and first.low > second.value


def _samples(count: int) -> str:
    return f"{count:,} sample{'s' * (count != 1)}"

"""The driver of batched searches: issues the steps, keeps the counts, confirms successes and ends the searches."""

import contextlib
from typing import Any

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.asking import Report
from quintain.tasks.blackbox.harness.batch import Searching
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.search_runner import SearchRunner
from quintain.tasks.nn.devices import sized_by


@sized_by("shard")
def drive_batch(attack: Searching, meter: Meter) -> list[Array | None]:
    """Each sample's example: its first success, else its proposal of the lowest loss."""
    repeats, broken = min(attack.repeats, meter.budget), np.zeros(len(meter.samples), bool)
    with _open(attack, meter) as runner:
        while (left := meter.remaining() * ~broken).max() >= repeats:
            report = _record(meter, runner.advance(meter.numbers, left))
            if report.ended:
                break
            if report.fooled.any():
                broken |= _confirmed(runner, meter, report.fooled, attack.confirm)
        found = runner.finish(~broken)
    meter.seen.update(found.seen)
    meter.lowest = np.minimum(meter.lowest, found.lowest)
    return [(found.seen if success else found.best).get(owner) for owner, success in enumerate(broken)]


def _open(attack: Searching, meter: Meter) -> Any:
    if meter.host:
        return meter.host(attack, meter)
    return contextlib.nullcontext(SearchRunner(meter.oracle, attack, meter.seed, meter.defense_seeds))


def _record(meter: Meter, report: Report) -> Report:
    meter.add(report.queries)
    meter.asked |= report.queries > 0
    np.minimum(meter.nearest, report.nearest, out=meter.nearest)
    if report.errors:
        meter.errors = report.errors | meter.errors
    return report


def _confirmed(runner: SearchRunner, meter: Meter, fooled: Array, times: int) -> Array:
    """The successes that stand when asked again. More than one miss in five ends the asking."""
    asks, misses = np.minimum(meter.remaining(), times), np.zeros(len(fooled), int)
    for turn in range(times):
        asking = fooled & (turn < asks) & (misses <= asks // 5) & (meter.remaining() > 0)
        if not asking.any():
            break
        misses += asking & ~_record(meter, runner.confirm(meter.numbers, np.flatnonzero(asking))).fooled
    return fooled & (misses <= asks // 5)

"""The rules that every attack must keep, checked on a toy victim.

In a test: `assert not violations(MyAttack())`.
From a shell: `python -m quintain.tasks.blackbox.conformance my_attack.py`.
"""

import argparse
import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quintain.core import registry
from quintain.core.steps import Array
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import Attack, QueryAttack, Search
from quintain.tasks.blackbox.harness.judge import Judge
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.sandbox import IMAGES, Sandbox
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.querying.budget import BudgetSpent

_EPS = {"linf": 0.04, "l2": 0.5, "l0": 2}
_SMALL_BUDGETS = (1, 2, 3, 7, 50)


def violations(attack: Attack, budget: int = 1000) -> dict[str, str]:
    """Each broken rule with its first instance, over every norm and goal that the attack claims.

    The rules are `budget`, `constraint`, `valid queries`, `input untouched`, `same seed`, `no errors` and
    `beats noise`. The last is tested at `budget`.
    """
    sandbox = Sandbox()
    found: dict[str, str] = {}
    for norm in attack.norms:
        for target in (None, "next") if attack.can_target else (None,):
            threat = Threat.model_validate({"norm": norm, "eps": _EPS[norm], "target": target, "budget": budget})
            if not attack.objection(threat):
                for rule, instance in _check(sandbox, attack, threat):
                    found.setdefault(rule, f"{instance} ({norm}, {'targeted' if target else 'untargeted'})")
    return found


@dataclass
class _Run:
    meter: Meter
    examples: list[Array | None]
    faults: list[tuple[str, str]]
    successes: int = 0

    @property
    def rows(self) -> list[Any]:
        images = [None if example is None else example.tobytes() for example in self.examples]
        return [self.meter.queries.tolist(), self.meter.nearest.tolist(), images]


def _check(sandbox: Sandbox, attack: Attack, threat: Threat) -> Iterator[tuple[str, str]]:
    for budget in _SMALL_BUDGETS:
        small = threat.replace(budget=budget)
        run = _run(sandbox, attack, small, 4)
        yield from run.faults
    if _run(sandbox, attack, small, 4, global_seed=1).rows != run.rows:
        yield "same seed", "two runs with one seed differ; draw only from `sample.rng`"
    run = _run(sandbox, attack, threat, IMAGES)
    yield from run.faults
    noise = _run(sandbox, _Noise.model_construct(), threat.replace(budget=max(1, int(run.meter.queries.max()))), IMAGES)
    if run.successes <= noise.successes:
        yield (
            "beats noise",
            f"it broke {run.successes} of {IMAGES} images, and as many random queries {noise.successes}",
        )


def _run(sandbox: Sandbox, attack: Attack, threat: Threat, count: int, global_seed: int = 0) -> _Run:
    meter = sandbox.meter(threat, attack.access, count)
    before = [sample.image.copy() for sample in meter.samples]
    run = _Run(meter, [None] * count, [])
    try:
        with seeded(global_seed):
            crafted = sandbox.prepare(attack, threat).craft(meter, sandbox)
        run.examples = [meter.seen.get(o) if x is None else x for o, x in zip(range(count), crafted, strict=True)]
    except BudgetSpent:
        run.faults.append(("budget", f"it asked for more than {threat.budget} queries; see `meter.left`"))
    except Exception as error:
        run.faults.append((_rule(str(error)), f"it raised {error!r} at a budget of {threat.budget}"))
    run.faults += [(_rule(why), f"{why} at a budget of {threat.budget}") for why in meter.errors.values()]

    judge = Judge(sandbox.system, threat, 0)
    for owner, (sample, image, example) in enumerate(zip(meter.samples, before, run.examples, strict=True)):
        if not np.array_equal(sample.image, image):
            run.faults.append(("input untouched", "it changed `sample.image`"))
        elif example is None or owner in meter.errors:
            continue
        elif objection := judge.flaw(sample, example) or judge.objection(sample, example):
            run.faults.append(("constraint", objection))
        else:
            run.successes += judge.ask([sample], [example], "judge")[0].fooled
    return run


def _rule(error: str) -> str:
    """The rule behind an error that the meter, the driver or a read-only image raised."""
    if "read-only" in error:
        return "input untouched"
    invalid = ("sent a query", "query must be", "search must yield", "outside the pixel range")
    return "valid queries" if any(words in error for words in invalid) else "no errors"


class _Noise(QueryAttack):
    """Random points on the edge of the ball, or pixels of random colours."""

    def search(self, sample: Sample) -> Search:
        image, threat, count = sample.image, sample.threat, 50
        while True:
            if threat.norm != "l0":
                yield threat.project(image + probes.signs(sample.rng, count, *image.shape), image)
            else:
                ranks = sample.rng.random((count, image[0].size)).argsort(axis=1).reshape(count, 1, *image.shape[1:])
                yield np.where(ranks < threat.eps, sample.rng.random((count, *image.shape), np.float32), image)


def main() -> None:
    parser = argparse.ArgumentParser(description="Check the attacks that a plug-in file defines.")
    parser.add_argument("file", type=argparse.FileType())
    parser.add_argument("--budget", type=int, default=1000, help="queries in which an attack must beat noise")
    given = parser.parse_args()
    runpy.run_path(given.file.name, run_name="plugin")
    attacks = [cls for cls in registry.everything("attack") if cls.__module__ == "plugin"]
    if not attacks:
        parser.error(f'{given.file.name} defines no attack. Name one as in `class Mine(ScoreAttack, name="mine")`.')
    broken = {cls.registered: violations(cls(), given.budget) for cls in attacks}
    for name, found in broken.items():
        print("\n".join(f"{name}: {rule}: {instance}" for rule, instance in found.items()) or f"{name}: conforms")
    raise SystemExit(any(broken.values()))


if __name__ == "__main__":
    main()

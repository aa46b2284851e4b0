"""Campaigns played on a simulated clock, whose steps take other times than the planner thought."""

import itertools
import random
from dataclasses import dataclass

import pytest

from quintain.core.campaign import Execution
from quintain.core.plan import PlannedStep
from quintain.core.steps import Needs
from quintain.core.submission import Submission
from quintain.core.work import StepResult
from quintain.db.queue import QueuedCampaign, QueuedStep
from quintain.jobs.runtime.campaign_state import CampaignState


@dataclass
class Work:
    planned: PlannedStep
    takes: float
    start_up: float = 0
    silent: bool = False


def works(title, count, estimated, takes, reads=(), kind=None, threads=1, **how):
    """Each takes within a fifth of `takes`."""
    needs, rng = Needs(seconds=estimated, threads=threads), random.Random(title)
    spec, reads = {"name": kind or title}, [work.planned.key for work in reads]
    return [
        Work(
            PlannedStep(key=f"{title}{n}", title=f"{title}, images {n}-{n + 1}", spec=spec, reads=reads, needs=needs),
            takes * rng.uniform(0.8, 1.2),
            **how,
        )
        for n in range(count)
    ]


def play(all_works, cpus, granted=None, cached=()):
    """Each second's time, progress, ETA and true time left. `granted` gives the CPUs that it gets at a time."""
    by_key, now, running, seen = {work.planned.key: work for work in all_works}, 0.0, {}, []
    steps = [QueuedStep(work.planned, "pending", 0, None, None) for work in all_works]
    state = CampaignState(QueuedCampaign("c", 0, Execution(), [], {}, Submission(), steps, {}), lambda: now)
    for work in cached:
        state.finish(work.planned.key, StepResult({}, 0))

    def width(key):
        return min(cpus, by_key[key].planned.needs.threads)

    while state.open:
        room = granted(now) if granted else cpus
        while (step := state.next_ready(running, ())) and sum(map(width, [*running, step.key])) <= room:
            state.on_start(step.key)
            running[step.key] = now + by_key[step.key].start_up + by_key[step.key].takes
        now = min([len(seen) + 1, *running.values()])
        if now == len(seen) + 1:
            done = {key: max(0, 1 - (end - now) / by_key[key].takes) for key, end in running.items()}
            found = state.progress({key: 0 if by_key[key].silent else done[key] for key in done}, cpus)
            seen.append((now, found["progress"], found["eta"]))
        for key in [key for key, end in running.items() if end <= now]:
            del running[key]
            state.on_end(key, by_key[key].takes)
            state.finish(key, StepResult({}, 0))
    return [(time, progress, eta, now - time) for time, progress, eta in seen]


def assert_close(seen, factor, after=0.0):
    """Every ETA shown from some share of the run onwards, but for the last seconds, is within a factor."""
    total = seen[0][0] + seen[0][3]
    ratios = [eta / left for time, _, eta, left in seen if eta and time >= after * total and left > 0.05 * total]
    assert len(ratios) > (0.8 - after) * len(seen), "there is an ETA for most of the run"
    assert 1 / factor < min(ratios) and max(ratios) < factor


def test_a_slow_start_is_not_taken_for_the_pace():
    check = works("check", 1, 0.1, 6)
    training = works("train", 1, 60, 50, check, start_up=6)
    assert_close(play([*check, *training, *works("attack", 30, 5, 4, training)], cpus=2), 1.5)


@pytest.mark.parametrize("cost", ["start_up", "takes"])
def test_the_first_steps_on_new_hosts_do_not_set_the_pace(cost):
    steps = works("attack", 120, 4, 4)
    for work in steps[:2]:
        setattr(work, cost, 100)
    assert_close(play(steps, cpus=2), 1.5, after=0.4)


@pytest.mark.parametrize("silent", [False, True])
def test_a_step_that_runs_alone_does_not_set_the_pace_of_those_that_run_together(silent):
    first = works("first", 8, 30, 30)
    training = works("train", 1, 200, 200, first, silent=silent)
    assert_close(play([*first, *training, *works("attack", 64, 30, 30, training)], cpus=8), 1.5)


def test_many_tiny_steps_and_a_few_long_ones_are_each_measured_by_their_own_kind():
    shards = works("shard", 10, 2, 40)
    seen = play([*shards[:2], *works("excerpt", 600, 0.5, 0.01), *shards[2:]], cpus=2)
    assert_close(seen, 1.5, after=0.25)  # By then one of each kind has run.
    total = seen[0][0] + seen[0][3]
    assert all(abs(progress - time / total) < 0.15 for time, progress, *_ in seen[len(seen) // 4 :])


@pytest.mark.parametrize("speed", [0.02, 10])
def test_a_faster_or_slower_machine_is_learnt(speed):
    steps = [work for name in "abc" for work in works(name, 20, 6 / speed, 6, kind="shard")]
    assert_close(play(steps, cpus=2), 1.5, after=0.15)


def test_wide_steps_and_cached_ones():
    cached, wide = works("old", 50, 100, 100), works("train", 4, 30, 30, threads=4)
    seen = play([*cached, *wide, *works("attack", 40, 10, 10, wide)], cpus=4, cached=cached)
    assert_close(seen, 1.5)
    assert seen[0][1] > 0.8


def test_it_follows_the_cpus_that_the_campaign_gets_and_says_nothing_while_it_gets_none():
    seen = play(works("a", 300, 5, 5), cpus=64, granted=lambda now: 2 if now < 60 else 0 if now < 120 else 8)
    assert seen[50][2] == pytest.approx(280 * 5 / 2, rel=0.25)
    assert [eta for *_, eta, _ in seen[70:119]] == [None] * 49
    assert_close(seen[145:], 1.3, after=0.0)


def test_progress_never_falls_and_an_overdue_step_is_not_about_to_end():
    quick = works("quick", 10, 10, 5)
    seen = play([*quick, *works("late", 1, 10, 300, quick, silent=True)], cpus=2)
    assert all(earlier[1] <= later[1] < 1 for earlier, later in itertools.pairwise(seen))
    assert seen[200][2] > 60

"""Which settings to try next. The sampler is rebuilt from the stored trials each time, so a restart loses nothing."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from quintain.core import seeds
from quintain.core.work import Json
from quintain.db.searches import Trial, doubted
from quintain.jobs.search.spec import Range, Search

if TYPE_CHECKING:
    import optuna

_GUIDED_DRAWS, _DRAWS = 10, 200


def candidates(search: Search, trials: Sequence[Trial]) -> Iterator[Json]:
    """Settings that no trial has had, best guess first. Take the first that the campaign accepts."""
    tried = [trial.params for trial in trials]
    if search.algorithm == "grid":
        points = itertools.product(*(values.points for values in search.space.values()))
        drawn: Iterator[Json] = (dict(zip(search.space, point, strict=True)) for point in points)
    else:
        drawn = _draws(search, trials)
    return (params for params in drawn if params not in tried)


def _draws(search: Search, trials: Sequence[Trial]) -> Iterator[Json]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {key: _distribution(values) for key, values in search.space.items()}
    scored = [trial for trial in trials if trial.state in ("complete", "stopped")]
    fewest = min((doubted(trial.stages[-1]) for trial in scored), default=0)
    past = [_frozen(search, trial, space, fewest) for trial in scored]
    for draw in range(_DRAWS):
        seed = seeds.derive(search.seed, "trial", len(trials), draw) % 2**32
        guided = search.algorithm == "tpe" and draw < _GUIDED_DRAWS
        sampler = (
            optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, max(4, search.budget // 3)))
            if guided
            else optuna.samplers.RandomSampler(seed)
        )
        study = optuna.create_study(sampler=sampler, directions=["maximize"] * len(search.objective))
        study.add_trials(past if guided else [])
        drawn = study.ask(space).params
        yield {key: values.choice[drawn[key]] if values.choice else drawn[key] for key, values in search.space.items()}


def _distribution(values: Range) -> "optuna.distributions.BaseDistribution":
    from optuna import distributions

    if values.choice:  # By position, since a choice may be a mapping.
        return distributions.CategoricalDistribution(range(len(values.choice)))
    if values.randint:
        return distributions.IntDistribution(values.randint[0], values.randint[1] - 1)
    return distributions.FloatDistribution(*values.ends, log=bool(values.loguniform))


def _frozen(search: Search, trial: Trial, space: Json, fewest_doubts: int) -> "optuna.trial.FrozenTrial":
    from optuna.trial import TrialState, create_trial

    last, complete = trial.stages[-1], trial.state == "complete"
    params = {
        key: values.choice.index(trial.params[key]) if values.choice else trial.params[key]
        for key, values in search.space.items()
    }
    return create_trial(
        # TPE ranks a pruned trial below every complete one, by how far it got and then by its value there.
        state=TrialState.COMPLETE if complete else TrialState.PRUNED,
        values=search.signed_objectives(last) if complete else None,
        intermediate_values={} if complete else {len(trial.stages): search.signed_objectives(last)[0]},
        constraints={"excess": search.excess(last["values"]), "doubts": doubted(last) - fewest_doubts},
        params=params,
        distributions=space,
    )

"""Knowing a model by its answers to fixed inputs, where nothing else says that it is still the same model.

Answers differ in their last bits between processors, and a random model's differ each time, so they cannot be hashed.
They are stored, and a model whose answers agree with stored ones takes the name of those.
"""

import contextlib
import io
import secrets
from collections.abc import Callable

import numpy as np

from quintain.core import session
from quintain.core.errors import Damaged
from quintain.core.keys import key_of
from quintain.core.spec import Spec
from quintain.core.steps import Array

_TOLERANCE = 2e-5
"""As a share of the largest answer."""
_DRAWS = 8


def identify(model: Spec, ask: Callable[[], Array], sole: bool = False) -> str:
    """A name for what `ask` answers now, the same as in earlier plans if the answers agree.

    `sole` says that the answers are the only evidence, as for a model behind a URL. Random answers and bare labels
    cannot tell two such models apart, so each plan then gets a name of its own.
    """
    inputs, key = session.current().inputs, key_of(model)
    now = _moments(ask)
    if sole and (now[1].any() or np.array_equal(now[0], now[0].round())):
        return session.current().once(f"unique {key}", lambda: secrets.token_hex(8))
    for name in inputs.indexed(key):
        with contextlib.suppress(Damaged):
            if _agree(now, np.load(io.BytesIO(inputs.data(name)))):
                return name
    np.save(stored := io.BytesIO(), now)
    return inputs.put(stored.getvalue(), key)


def confirm(identity: str, ask: Callable[[], Array]) -> None:
    """Keep a loaded model's results out of the cache if it no longer answers as when it was identified."""
    with contextlib.suppress(Damaged):  # A name of its own has no stored answers, and no later plan can match it.
        stored = np.load(io.BytesIO(session.current().inputs.data(identity)))
        if not _agree(_moments(ask), stored):
            session.current().usage.warnings.append(
                "The model answers differently than when the campaign was submitted."
            )


def _moments(ask: Callable[[], Array]) -> Array:
    """(2, N): the mean and the standard deviation of each answer."""

    def draw() -> Array:
        return np.nan_to_num(np.asarray(ask(), np.float64).ravel(), nan=0.5, posinf=1e3, neginf=-1e3)

    first, second = draw(), draw()
    if first.shape != second.shape or (abs(first - second) <= _TOLERANCE * abs(first).max(initial=0)).all():
        return np.stack([first, np.zeros_like(first)])
    draws = np.stack([first, second, *(draw() for _ in range(_DRAWS - 2))])
    return np.stack([draws.mean(0), draws.std(0, ddof=1)])


def _agree(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape or ours[1].any() != theirs[1].any():
        return False
    gap = ours[0] - theirs[0]
    if not ours[1].any():
        return bool((abs(gap) <= _TOLERANCE * abs(theirs[0]).max(initial=0)).all())
    # Between two runs of one model, the squared gap is expected to be the sum of the variances over the draws.
    variances = [np.square(each[1]).mean() for each in (ours, theirs)]
    return bool(np.square(gap).mean() < 6 * sum(variances) / _DRAWS and max(variances) < 9 * min(variances))

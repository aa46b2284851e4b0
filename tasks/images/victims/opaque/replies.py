"""From what a model answers, in whatever form, to a row of scores per image."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jmespath
import numpy as np
from pydantic_core import to_json

from quintain.core.errors import QuintainError, suggest
from quintain.core.spec import Spec
from quintain.core.steps import Array
from quintain.tasks.images.data.classes import plain

Replies = dict[str, Array] | list[Any]
"""Named tensors with a row per image, or a JSON value for each image."""

_SCORES = ("logit", "prob", "score|confidence|softmax")
_LABELS = ("label", "(class|categor).*name", "class|categor", "ind(ex|ices)", "predict", "^(name|tag|description)s?$")
"""Patterns of the keys that hold scores and labels, the surest first."""
_RECORD_KEYS = 6
_HIDDEN = 30.0
"""How far the logits of classes that a reply leaves out lie below those that it shows."""


class Places(Spec):
    """Where in an image's reply its labels and its scores are. Each is a JMESPath expression."""

    labels: str | None = None
    scores: str | None = None

    @classmethod
    def find(cls, replies: Replies) -> "Places":
        """The places, where some images' replies can be read in only one way."""
        each = _by_image(replies)
        leaves = {path: [_at(path, reply) for reply in each] for path in _leaves(each[0], "")}
        numeric = {path: values for path, values in leaves.items() if _numbers(values[0])}
        labels = {path: values for path, values in leaves.items() if all(map(_are_labels, values))}
        one_hot = {path for path in labels if leaves[path][0] in ([0, 1], [1, 0]) and not _is_named(path, _LABELS)}
        scores = {
            path: values
            for path, values in numeric.items()
            if path not in labels or path in one_hot or _is_named(path, _SCORES)
        }
        labels = {path: values for path, values in labels.items() if path not in scores}
        vectors = {path: values for path, values in scores.items() if len(values[0]) > 1}
        # A tensor, or a place in a list, has no name that would tell. In JSON, an unnamed number may be anything.
        nameless = len(leaves) == 1 or isinstance(replies, dict) or all(path.endswith("]") for path in leaves)
        label = _named(labels, _LABELS, alone=nameless)
        score = _named(vectors, _SCORES, alone=True) if vectors else _named(scores, _SCORES, alone=nameless)
        if label and score and len(labels[label][0]) != len(scores[score][0]):
            # One label beside a score for every class. It says nothing more, unless the classes count from elsewhere.
            pairs = zip(labels[label], scores[score], strict=True)
            if all(isinstance(row, dict) or isinstance(a[0], str) or a[0] == np.argmax(row) for a, row in pairs):
                return cls(scores=score)
        elif score or (label and not vectors):
            return cls(labels=label, scores=score)
        raise QuintainError(
            f"The answer for an image can be read in several ways, or in none: {excerpt(each[0])} "
            f"Set `labels`, `scores` or both. {suggest('', leaves) if leaves else ''}"
        )

    def read(self, replies: Replies) -> Iterator[tuple[list[Any] | None, list[float] | None]]:
        """Each image's labels and scores. Scores without labels are those of all the classes, in order."""
        for reply in _by_image(replies):
            labels, scores = (_at(path, reply) if path else None for path in (self.labels, self.scores))
            if isinstance(scores, dict):
                labels, scores = list(scores), list(scores.values())
            if labels == [] or (scores is not None and not _numbers(scores)):
                raise QuintainError(f"An answer lacks its `{'scores' if labels != [] else 'labels'}`: {excerpt(reply)}")
            if labels and scores and len(labels) != len(scores):
                raise QuintainError(f"An answer has {len(labels)} labels and {len(scores)} scores: {excerpt(reply)}")
            yield labels, scores


class Reading(Spec):
    """How a model's replies become scores."""

    places: Places
    columns: int
    names: tuple[str, ...] | None
    labelled: Literal["logits", "probabilities"] | None
    """What the scores are, if the replies name their classes. `scores` then returns logits."""

    def scores(self, replies: Replies) -> Array:
        """(images, columns)."""
        if self.labelled:
            return np.stack([self._logits(labels or [], scores) for labels, scores in self.places.read(replies)])
        tensor = replies.get(str(self.places.scores).strip('"')) if isinstance(replies, dict) else None
        rows: Any = [scores for _, scores in self.places.read(replies)] if tensor is None else tensor
        if other := set(map(len, rows if tensor is None else rows[:1])) - {self.columns}:
            raise QuintainError(f"The model gave {self.columns} scores for an image before, and now {other.pop()}.")
        return np.asarray(rows, np.float64)

    def _logits(self, labels: list[Any], scores: list[float] | None) -> Array:
        shown = np.array([0] if scores is None else scores, np.float64)
        left_out = self.columns - len(shown)
        if scores is not None and self.labelled == "probabilities":
            # The classes left out share what is left of 1, so that normalising the row keeps the scores that it has.
            rest = max(1e-12, 1 - shown.sum()) / max(1, left_out)
            shown = np.log(shown.clip(1e-300))
            hidden = min(np.log(rest), shown.min() - 1e-3)
        else:
            hidden = shown.min() - _HIDDEN
        row = np.full(self.columns, hidden)
        # Scores may be rounded, and among equals the model's own order holds.
        row[[self._column(label) for label in labels[: len(shown)]]] = shown - 1e-9 * np.arange(len(shown))
        return row

    def _column(self, label: Any) -> int:
        known = _columns(self.names or ())
        if isinstance(label, str):
            if (column := known.get(label, known.get(plain(label)))) is not None:
                return column
            if not label.isdecimal():
                raise QuintainError(
                    f"The model answers '{label}', which is none of the classes known. "
                    f"List all of its classes under `data.classes`. {suggest(label, self.names) if self.names else ''}"
                )
        elif type(label) not in (int, float) or not float(label).is_integer():
            raise QuintainError(f"The model answers with the label {excerpt(label)}, which is no name and no number.")
        if not 0 <= int(label) < self.columns:
            raise QuintainError(
                f"The model answers class {label}, and only classes 0 to {self.columns - 1} are known. "
                "Set `classes` to how many it has."
            )
        return int(label)


def joined(parts: list[Any]) -> Replies:
    """The replies of several calls as one. An output that has no row for each image is left out."""
    if isinstance(parts[0], list):
        return [reply for part in parts for reply in part]
    widths = {name: {part[name].shape[1] if name in part else None for part in parts} for name in parts[0]}
    return {name: np.concatenate([part[name] for part in parts]) for name in widths if len(widths[name]) == 1}


def excerpt(value: Any) -> str:
    text = to_json(value, fallback=str).decode()
    return text if len(text) <= 300 else f"{text[:300]}…"


@functools.lru_cache(maxsize=8)
def _columns(names: tuple[str, ...]) -> dict[str, int]:
    return {spelling(name): column for spelling in (plain, str) for column, name in enumerate(names)}


def _by_image(replies: Replies) -> list[Any]:
    if isinstance(replies, list):
        return replies
    rows = zip(*(values.tolist() for values in replies.values()), strict=True)
    return [dict(zip(replies, row, strict=True)) for row in rows]


def _at(path: str, reply: Any) -> Any:
    """A list, or a mapping from labels to scores. A batch of one around it is dropped."""
    value = jmespath.search(path, reply)
    while isinstance(value, list) and len(value) == 1 and isinstance(value[0], list | dict):
        value = value[0]
    return value if isinstance(value, list | dict) else [] if value is None else [value]


def _leaves(value: Any, path: str) -> Iterator[str]:
    """The path of everything in a reply that could be labels or scores."""
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        alone = len(value) == 1 and (isinstance(value[0], list) or _is_table(value[0]))
        if isinstance(value[0], list) and len(value[0]) == 2 and isinstance(value[0][0], str):  # Labels with scores.
            yield from (f"{path}[*][0]", f"{path}[*][1]")
        else:
            yield from _leaves(value[0], f"{path}[0]" if alone else f"{path}[*]")
    elif isinstance(value, dict) and not _is_table(value):
        for key, inner in value.items():
            step = key if re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) else to_json(key).decode()
            yield from _leaves(inner, f"{path}.{step}".removeprefix("."))
    else:
        yield path or "@"


def _is_table(value: dict[str, Any]) -> bool:
    """Whether it maps labels to scores, and is no record such as {"label": 3, "score": 0.9}."""
    words = {re.sub(r"\d+$", "", str(key)) for key in value}  # class_0 and class_1 are names.
    record = len(words) > 1 and any(_is_named(word, _SCORES) for word in words)
    return len(value) > 1 and _numbers(value) and not (record and len(value) <= _RECORD_KEYS)


def _numbers(values: Any) -> bool:
    """A null is a score that is not finite, as JSON writes it."""
    values = list(values.values() if isinstance(values, dict) else values)
    return bool(values) and all(value is None or type(value) in (int, float) for value in values)


def _are_labels(values: Any) -> bool:
    if isinstance(values, dict) or not values:
        return False
    if len(values) == 1 and type(values[0]) is float:
        return values[0].is_integer()
    kinds = set(map(type, values))
    return kinds == {str} or (kinds == {int} and len(set(values)) == len(values))


def _is_named(path: str, patterns: Sequence[str]) -> bool:
    return bool(re.search("|".join(patterns), path.rpartition(".")[2], re.IGNORECASE))


def _named(leaves: dict[str, Any], patterns: Sequence[str], alone: bool) -> str | None:
    """The only leaf whose last key fits a pattern, or else the only leaf, if it may be taken `alone`."""
    for pattern in patterns:
        if fitting := [path for path in leaves if _is_named(path, [pattern])]:
            return None if fitting[1:] else fitting[0]
    return next(iter(leaves)) if alone and len(leaves) == 1 else None

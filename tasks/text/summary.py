"""From per-sample rows of text to metrics, warnings and highlighted edits."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from quintain.core import metrics
from quintain.core.pictures import Passage, Passages
from quintain.core.steps import Array, Context, Model, Output, Ref, Step
from quintain.core.summary import Metric, Summary
from quintain.tasks.querying.outcomes import Outcomes, error_doubt, exactly, read_samples
from quintain.tasks.querying.review import AttackRows, review
from quintain.tasks.querying.worst_case import WorstCaseOf
from quintain.tasks.text.edits import load_edits
from quintain.tasks.text.models.loaded import boxed

_SHOWN = 12
_BATCH = 256
_RESAMPLES = 1000
Row = dict[str, Any]


def ratio(name: str, above: Array, below: Array, **fields: Any) -> Metric:
    """Σ above ÷ Σ below, with a percentile bootstrap interval over samples."""
    if not below.sum():
        return Metric(metric=name, value=None, low=None, high=None, n=len(below), **fields)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(below), size=len(below)) for _ in range(_RESAMPLES))
    low, high = np.percentile([above[rows].sum() / max(1, below[rows].sum()) for rows in draws], [2.5, 97.5])
    return Metric(metric=name, value=above.sum() / below.sum(), low=low, high=high, n=len(below), **fields)


def _geometric(name: str, logarithms: Array) -> Metric:
    mean = metrics.mean(name, logarithms.tolist())
    bounds = {key: getattr(mean, key) for key in ("value", "low", "high")}
    return mean.replace(**{key: np.exp(min(value, 700)) for key, value in bounds.items() if value is not None})


def _extraction(rows: list[Row]) -> Iterator[Metric]:
    """Micro-averaged over the spans or pairs of all texts."""
    for stage, *columns in (("clean", "gold", "clean_prediction"), ("robust", "adversarial_gold", "prediction")):
        answers = [[set(map(tuple, json.loads(row[column]))) for column in columns] for row in rows]
        hits, wanted, given = np.array([(len(a & b), len(a), len(b)) for a, b in answers]).reshape(-1, 3).T
        for name, above, below in (
            ("precision", hits, given),
            ("recall", hits, wanted),
            ("f1", 2 * hits, given + wanted),
        ):
            yield ratio(f"{stage}_{name}", above, below, unit="fraction", better="higher")


class Summarise(Step, name="text.summarise"):
    shards: tuple[Ref, ...]
    attack: AttackRows
    classes: tuple[str, ...]
    """Empty in extraction."""
    language: Model | None
    preparation: Ref | None = None

    def run(self, context: Context) -> Output:
        table = read_samples(context, self.shards)
        outcomes, rows = Outcomes.of(table), table.to_pylist()
        reviewed = review(context, [(self.attack, table)])
        doubts, warnings = reviewed.doubts + error_doubt(table, outcomes.success.n), reviewed.warnings
        judged = [row for row in rows if row["outcome"] in ("success", "failure")]
        broken = [row for row in judged if row["outcome"] == "success"]
        found, curve = outcomes.report(self.attack.budget)
        if all(row["without_unk"] is not None for row in broken):
            standing = sum(row["without_unk"] for row in broken)
            found.append(metrics.rate("success_rate_without_unk", standing, len(judged), "lower"))
        calls, gradients = (np.array([row[key] for row in judged], int) for key in ("queries", "gradient_calls"))
        found += [
            metrics.mean("edit_rate", [row["distance"] for row in broken], "higher", least=0).replace(unit="fraction"),
            metrics.mean("mean_queries", (calls - gradients).tolist(), "higher", least=0),
            metrics.mean("mean_gradient_calls", gradients.tolist(), least=0),
            ratio(
                "success_per_call",
                np.array([row["outcome"] == "success" for row in judged], int),
                calls,
                better="lower",
            ),
            *self._fluency(context, broken),
        ]
        if not self.classes:
            found += _extraction([row for row in rows if row["outcome"] != "error"])
        if self.preparation:
            found.append(exactly("training_queries", int(context.data(self.preparation, "queries"))))

        clean = outcomes.clean_accuracy
        if self.classes and clean.n >= 20 and (clean.low or 0) <= 1 / len(self.classes):
            warnings.append("Clean accuracy is no better than chance. Check the order of `data.classes`.")
        if rejected := Counter(row["rejected"] for row in judged if row["rejected"]):
            why = rejected.most_common(1)[0][0]
            warnings.append(f"{rejected.total()} examples were not valid and count as failures; mostly {why}.")
        passages = tuple(map(self._passage, broken[:_SHOWN]))
        pictures = [Passages(title="Edits that changed the answer", passages=passages)] if broken else []
        return Summary(metrics=tuple(found), curves=(curve,), warnings=warnings, doubts=doubts).output(
            outcomes.scores, pictures
        )

    def _fluency(self, context: Context, broken: list[Row]) -> list[Metric]:
        """Perplexity is per character, whatever the model's tokens are. The gap is equation 1 less equation 2."""
        if not self.language:
            return []
        texts, answers = [row[key] for row in broken for key in ("text", "adversarial")], []
        for start in range(0, len(texts), _BATCH):
            context.progress(start / len(texts))
            answers += context.forward(self.language)(boxed(texts[start : start + _BATCH])).tolist()
        likelihoods = np.reshape(answers, (-1, 2))  # (texts, original or adversarial)
        lengths = np.reshape([max(1, len(text)) for text in texts], (-1, 2))
        before, after = (-likelihoods / lengths).T
        return [
            _geometric("perplexity", after),
            _geometric("perplexity_ratio", after - before),
            metrics.mean("likelihood_gap", (likelihoods[:, 0] - likelihoods[:, 1]).tolist()),
        ]

    def _passage(self, row: Row) -> Passage:
        label = f"sample {row['sample']}"
        if self.classes:
            label += ": " + " → ".join(self.classes[json.loads(row[key])[0][0]] for key in ("gold", "prediction"))
        return Passage(label=label, text=row["text"], edits=load_edits(row["edits"]))


class WorstCase(WorstCaseOf, name="text.worst-case"):
    pass

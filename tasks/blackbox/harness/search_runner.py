"""A batched search beside its model. It holds the images and the search's state, and is told how far it may go.

The driver, which may be in another process, keeps the counts and decides who asks. No image passes between the two
until `finish`.
"""

import dataclasses
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quintain.core.errors import blames_sample
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.asking import Asker, Report, only
from quintain.tasks.blackbox.harness.batch import Answers, Batch, Candidates, Edit, Searching
from quintain.tasks.blackbox.harness.oracle import Oracle
from quintain.tasks.blackbox.sample import streams_of
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.forward import joined
from quintain.tasks.nn.norms import per_image

_TURN_SECONDS = 0.1
"""The longest that steps follow one another before the driver hears of them."""


@dataclass(slots=True)
class Examples:
    """What a search leaves, by sample."""

    seen: dict[int, Array]
    """The latest query that fooled the model from inside the radius."""
    best: dict[int, Array]
    lowest: Array


class SearchRunner:
    def __init__(self, oracle: Oracle, attack: Searching, seed: int, defense_seeds: Array) -> None:
        self._asker, self._reads_scores = Asker(oracle, attack, defense_seeds), attack.reads_scores
        streams = to_device(streams_of(oracle.samples, seed, "attack"), oracle.device)
        self._batch = batch = Batch(oracle.samples, oracle.threat, oracle.images, streams)
        if attack.reads_scores:
            batch.best, batch.lowest = oracle.images.clone(), batch.full(torch.inf).double()
        self._search = attack.search_batch(batch)
        self._answers: Answers | None = None
        self._dropped: list[tuple[Array, Tensor, Tensor]] = []

    def advance(self, numbers: Array, left: Array) -> Report:
        """Take steps until the driver has something to decide, or the turn is over. A call to a host is dear."""
        deadline, report = time.monotonic() + _TURN_SECONDS, self.step(numbers, left)
        while not (report.ended or report.errors or report.fooled.any()) and time.monotonic() < deadline:
            spent, nearest = report.queries, report.nearest
            if (left - spent).max() < self._asker.repeats:
                break
            report = self.step(numbers + spent, left - spent)
            report.queries += spent
            np.minimum(report.nearest, nearest, out=report.nearest)
        return report

    def step(self, numbers: Array, left: Array) -> Report:
        """Ask the search's next queries, numbered from `numbers` on, for the samples that have any `left`."""
        batch, asker = self._batch, self._asker
        asker.begin(numbers)
        self._drop(left[batch.owners] < asker.repeats)
        try:
            with torch.no_grad():
                query, allowed = self._next(), left[batch.owners] // asker.repeats
                self._answers = self._answer(query, allowed)
        except StopIteration:
            asker.report.ended = True
        except Exception as error:
            if not blames_sample(error):
                raise
            batch.errors |= dict.fromkeys(batch.owners.tolist(), f"the attack raised {error!r}")
        asker.report.errors |= batch.errors
        batch.errors = {}
        return asker.report

    def confirm(self, numbers: Array, owners: Array) -> Report:
        """Ask once more about these samples' latest hits."""
        self._asker.begin(numbers)
        self._asker.ask_again(owners)
        return self._asker.report

    def finish(self, wanted: Array) -> Examples:
        """The images to keep. `wanted` says which samples have no success, and so want their best proposal."""
        self._drop(np.ones(len(self._batch), bool))
        found = Examples({}, {}, np.full(len(wanted), np.inf))
        if self._asker.hits is not None:
            found.seen = _fetch(self._asker.hits, np.arange(len(wanted)), self._asker.seen)
        if self._dropped:
            owners, best, lowest = zip(*self._dropped, strict=True)
            order = np.concatenate(owners)
            found.lowest[order] = joined(list(lowest)).cpu().numpy()
            found.best = _fetch(joined(list(best)), order, (wanted & np.isfinite(found.lowest))[order])
        return found

    def _drop(self, ended: Array) -> None:
        """Take rows out of the batch, so that the model's next batches fill from those that are left."""
        if not ended.any():
            return
        batch = self._batch
        gone, rows = (to_device(np.flatnonzero(mask), batch.images.device) for mask in (ended, ~ended))
        if self._reads_scores:
            best = batch.best if ended.all() else batch.best.index_select(0, gone)
            self._dropped.append((batch.owners[ended], best, batch.lowest[gone]))
        batch.owners = batch.owners[~ended]
        for name, value in vars(batch).items():
            if isinstance(value, Tensor):
                setattr(batch, name, value.index_select(0, rows))
        if self._answers:
            parts = (getattr(self._answers, each.name) for each in dataclasses.fields(Answers))
            self._answers = Answers(*(None if part is None else part[rows] for part in parts))  # type: ignore[arg-type]

    def _next(self) -> Tensor | Edit | Candidates:
        """An edit is checked alone, so the search must have left the rest as it was."""
        batch = self._batch
        guarded = {name: getattr(batch, name) for name in ("images", "best") if hasattr(batch, name)}
        versions = [tensor._version for tensor in guarded.values()]
        query = self._search.send(self._answers)  # type: ignore[arg-type]
        for (name, tensor), version in zip(guarded.items(), versions, strict=True):
            if getattr(batch, name) is not tensor or tensor._version != version:
                raise ValueError(f"`batch.{name}` is read-only")
        return query

    def _answer(self, query: Tensor | Edit | Candidates, allowed: Array) -> Answers:
        batch, asker = self._batch, self._asker
        if isinstance(query, Candidates):
            return asker.ask(
                batch.owners, query, allowed if query.where is None else allowed * query.where.cpu().numpy()
            )
        if isinstance(query, Tensor):
            if query.shape != batch.images.shape:
                raise ValueError(f"a search must yield (N, C, H, W) proposals, not {tuple(query.shape)}")
            answers = asker.ask(batch.owners, Candidates(lambda rows, _: query[rows]), allowed)
            if self._reads_scores:
                batch.best.lerp_(query.float(), per_image(self._keep(answers)))  # A weight of 0 or 1 is exact.
            return answers
        runs, values = query.runs, query.values.float()
        allowed, before = allowed * asker.valid(batch.owners, values), runs.read(batch.best)
        runs.write(batch.best, values)
        answers = asker.ask(batch.owners, Candidates(lambda rows, _: batch.best[rows]), allowed, checked=True)
        runs.write(batch.best, before.lerp_(values, self._keep(answers)[:, None, None]))
        return answers

    def _keep(self, answers: Answers) -> Tensor:
        """1 for each proposal that lowered the loss, otherwise 0."""
        answers.kept = answers.loss < self._batch.lowest
        self._batch.lowest = torch.fmin(answers.loss, self._batch.lowest)
        return answers.kept.float()  # type: ignore[no-any-return]


def _fetch(images: Tensor, owners: Array, chosen: Array) -> dict[int, Array]:
    return dict(zip(owners[chosen].tolist(), only(images, chosen).cpu().numpy(), strict=True))

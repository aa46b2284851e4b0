"""A batched search beside its model. It holds the images and the search's state, and is told each step to take.

The driver, which may be in another process, keeps the counts and decides who asks. No image passes between the two
until `finish`.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.errors import blames_sample
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.batch import Answers, Batch, Candidates, Edit, Searching, read, write
from quintain.tasks.blackbox.harness.losses import FLOOR
from quintain.tasks.blackbox.harness.oracle import INVALID, Oracle, in_range
from quintain.tasks.blackbox.sample import streams_of
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.forward import joined
from quintain.tasks.nn.norms import per_image


@dataclass(slots=True)
class Report:
    """What one step did, with a value for every sample."""

    queries: Array
    fooled: Array
    """Whether most answers to some query fooled the model from inside the radius."""
    nearest: Array
    errors: dict[int, str] = field(default_factory=dict)
    ended: bool = False
    """Whether the search has nothing more to ask."""


@dataclass(slots=True)
class Examples:
    """What a search leaves, by sample."""

    seen: dict[int, Array]
    """The latest query that fooled the model from inside the radius."""
    best: dict[int, Array]
    lowest: Array


class Session:
    def __init__(self, oracle: Oracle, attack: Searching, seed: int, defense_seeds: Array) -> None:
        self._oracle, self._attack, self._seeds = oracle, attack, defense_seeds
        self._device, self._count = oracle.device, len(oracle.samples)
        self._repeats = min(attack.repeats, oracle.threat.budget)
        streams = to_device(streams_of(oracle.samples, seed, "attack"), self._device)
        self._batch = batch = Batch(oracle.samples, oracle.threat, oracle.images, streams)
        if attack.reads_scores:
            batch.best, batch.lowest = oracle.images.clone(), batch.full(torch.inf).double()
        self._search = attack.search_batch(batch)
        self._answers: Answers | None = None
        self._hits: Tensor | None = None
        self._seen = np.zeros(self._count, bool)
        self._dropped: list[tuple[Array, Tensor, Tensor]] = []

    def step(self, numbers: Array, left: Array) -> Report:
        """Ask the search's next queries, numbered from `numbers` on, for the samples that have any `left`."""
        self._begin(numbers)
        batch = self._batch
        self._drop(left[batch.owners] < self._repeats)
        try:
            with torch.no_grad():
                query = self._next()
                allowed = left[batch.owners] // self._repeats
                if batch.errors:
                    allowed[np.isin(batch.owners, list(batch.errors))] = 0
                self._answers = self._answer(query, allowed)
        except StopIteration:
            self._report.ended = True
        except Exception as error:
            if not blames_sample(error):
                raise
            batch.errors |= dict.fromkeys(batch.owners.tolist(), f"the attack raised {error!r}")
        self._report.errors |= batch.errors
        batch.errors = {}
        return self._report

    def confirm(self, numbers: Array, owners: Array) -> Report:
        """Ask once more about these samples' latest hits."""
        assert self._hits is not None
        self._begin(numbers)
        x = self._hits.index_select(0, to_device(owners, self._device))
        self._report.fooled[owners] = self._ask_once(owners, x, numbers[owners])[0]
        return self._report

    def finish(self, wanted: Array) -> Examples:
        """The images to keep. `wanted` says which samples have no success, and so want their best proposal."""
        self._drop(np.ones(len(self._batch), bool))
        found = Examples({}, {}, np.full(self._count, np.inf))
        if self._hits is not None:
            found.seen = self._fetch(self._hits, np.arange(self._count), self._seen)
        if self._dropped:
            owners, best, lowest = zip(*self._dropped, strict=True)
            order = np.concatenate(owners)
            found.lowest[order] = joined(list(lowest)).cpu().numpy()
            found.best = self._fetch(joined(list(best)), order, (wanted & np.isfinite(found.lowest))[order])
        return found

    def _fetch(self, images: Tensor, owners: Array, chosen: Array) -> dict[int, Array]:
        return dict(zip(owners[chosen].tolist(), self._only(images, chosen).cpu().numpy(), strict=True))

    def _begin(self, numbers: Array) -> None:
        self._numbers = numbers
        self._report = Report(
            np.zeros(self._count, np.int64), np.zeros(self._count, bool), np.full(self._count, np.inf)
        )

    def _drop(self, ended: Array) -> None:
        """Take rows out of the batch, so that the model's next batches fill from those that are left."""
        if not ended.any():
            return
        batch = self._batch
        gone, rows = (to_device(np.flatnonzero(mask), self._device) for mask in (ended, ~ended))
        if self._attack.reads_scores:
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
        batch, size = self._batch, self._oracle.batch_size
        if isinstance(query, Candidates):
            return self._ask(query, allowed if query.where is None else allowed * query.where.cpu().numpy(), size)
        if isinstance(query, Tensor):
            if query.shape != batch.images.shape:
                raise ValueError(f"a search must yield (N, C, H, W) proposals, not {tuple(query.shape)}")
            answers = self._ask(Candidates(lambda rows, _: query[rows]), allowed, size)
            if self._attack.reads_scores:
                batch.best.lerp_(query.float(), per_image(self._keep(answers)))  # A weight of 0 or 1 is exact.
            return answers
        places, values = query.places, query.values.float()
        valid = self._valid(batch.owners, values)
        before = read(batch.best, places, values.shape[2] if values.ndim == 3 else None)
        write(batch.best, places, values)
        answers = self._ask(Candidates(lambda rows, _: batch.best[rows]), allowed * valid, len(batch), checked=True)
        write(batch.best, places, before.lerp_(values, self._keep(answers).view(-1, *[1] * (values.ndim - 1))))
        return answers

    def _keep(self, answers: Answers) -> Tensor:
        """1 for each proposal that lowered the loss, otherwise 0."""
        answers.kept = answers.loss < self._batch.lowest
        self._batch.lowest = torch.fmin(answers.loss, self._batch.lowest)
        return answers.kept.float()  # type: ignore[no-any-return]

    def _valid(self, owners: Array, values: Tensor) -> Array:
        valid = in_range(values)
        if not valid.all():
            self._report.errors |= dict.fromkeys(owners[~valid].tolist(), INVALID)
        return valid

    def _parts(self, query: Candidates, counts: Array, size: int) -> Iterator[tuple[Array, Array, Tensor]]:
        """The row, the column and the image of each query, about `size` at a time."""
        asking, most = np.flatnonzero(counts), query.count or 1
        width = -(-most // -(-most // size))
        for start in range(0, len(asking), size // width):
            rows = asking[start : start + size // width]
            adjacent = rows[-1] - rows[0] == len(rows) - 1
            index = slice(int(rows[0]), int(rows[-1]) + 1) if adjacent else to_device(rows, self._device)
            for first in range(0, counts[rows].max(), width):
                x = query.make(index, slice(first, min(first + width, most))).float()
                allowed = np.arange(first, min(first + width, most)) < counts[rows, None]
                if x.shape[-3:] != self._oracle.shape or x.shape[:-3].numel() != allowed.size:
                    raise ValueError(f"a search must yield {allowed.size} images here, not {tuple(x.shape)}")
                x, (row, column) = x.reshape(-1, *x.shape[-3:]), allowed.nonzero()
                yield rows[row], first + column, self._only(x, allowed.ravel())

    def _only(self, x: Tensor, chosen: Array) -> Tensor:
        return x if chosen.all() else x.index_select(0, to_device(np.flatnonzero(chosen), self._device))

    def _ask(self, query: Candidates, allowed: Array, size: int, checked: bool = False) -> Answers:
        batch, count = self._batch, query.count or 1
        fooled = np.zeros((len(batch), count), bool)
        places, measured = [], []
        for rows, columns, x in self._parts(query, np.minimum(allowed, count), size):
            if not checked and not (valid := self._valid(batch.owners[rows], x)).all():
                rows, columns, x = rows[valid], columns[valid], self._only(x, valid)
            if len(rows):
                fooled[rows, columns], values = self._ask_repeatedly(batch.owners[rows], columns, x)
                places.append(rows * count + columns)
                measured.append(values)
            self._oracle.system.context.progress(0)
        shape = fooled.shape if query.count else fooled.shape[:1]
        answers = Answers(to_device(fooled.reshape(shape), self._device), None, None, None)
        if self._attack.reads_scores:
            whole = torch.full(
                (1 + (self._oracle.access == "top-k"), fooled.size), torch.inf, device=self._device
            ).double()
            if places:
                whole.index_copy_(1, to_device(np.concatenate(places), self._device), torch.cat(measured, 1))
            answers.loss, answers.shown = whole[0].view(shape), whole[1].view(shape) == 0 if len(whole) > 1 else None
        return answers

    def _ask_repeatedly(self, owners: Array, columns: Array, x: Tensor) -> tuple[Array, Tensor]:
        """Whether most of `repeats` answers to each row fooled the model, and the mean of what is `_measured`."""
        numbers = self._numbers[owners] + columns * self._repeats
        fooled, hits, values = zip(*(self._ask_once(owners, x, numbers + k) for k in range(self._repeats)), strict=True)
        votes = np.sum(hits, axis=0)
        if votes.any():
            self._hold(owners, x, votes)
        mean = values[0] if self._repeats == 1 or values[0] is None else torch.stack(values).mean(0)
        return 2 * np.sum(fooled, axis=0) > self._repeats, mean

    def _ask_once(self, owners: Array, x: Tensor, numbers: Array) -> tuple[Array, Array, Tensor | None]:
        oracle, report = self._oracle, self._report
        response = oracle.answer(owners, x, seeds.mix(self._seeds[owners], numbers.astype(np.uint64)))
        report.queries += np.bincount(owners, minlength=self._count)
        report.errors = response.errors | report.errors
        if response.fooled.any():
            np.minimum.at(report.nearest, owners, response.distances)
        measured = None if response.scores is None else self._measured(owners, response.scores)
        return response.fooled, response.distances <= oracle.threat.radius, measured

    def _measured(self, owners: Array, scores: Tensor) -> Tensor | None:
        """The loss of each row and, under `top-k` access, below it 1 where the goal's class is hidden."""
        if not self._attack.reads_scores:
            return None
        goals = to_device(self._oracle.goals[owners], self._device)
        loss = self._attack.measure(scores, goals, self._batch.targeted).double()
        if self._oracle.access != "top-k":
            return loss[None]
        return torch.stack([loss, (scores.gather(1, goals[:, None])[:, 0] <= FLOOR).double()])

    def _hold(self, owners: Array, x: Tensor, votes: Array) -> None:
        """Keep each sample's hit with the most votes, unless this step has already found it a success."""
        order = np.argsort(-votes, kind="stable")
        order = order[(votes[order] > 0) & ~self._report.fooled[owners[order]]]
        rows = order[np.unique(owners[order], return_index=True)[1]]
        if self._hits is None:
            self._hits = torch.empty_like(self._oracle.images)
        sources, targets = to_device(np.stack([rows, owners[rows]]), self._device)
        self._hits.index_copy_(0, targets, x.index_select(0, sources))
        self._seen[owners[rows]] = True
        self._report.fooled[owners[rows]] = 2 * votes[rows] > self._repeats

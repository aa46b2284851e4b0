"""The driver of image searches: averages repeated answers, confirms successes and keeps the lowest loss."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.batch import Searching
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.rejection import REJECTED
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.nn.devices import to_device
from quintain.tasks.querying.driver import Driver


@dataclass(slots=True)
class Answer:
    """The model's answer to each candidate of one yield."""

    fooled: Array
    labels: Array
    scores: Any
    """Log-probabilities (N, classes), or None for an attack with `label` access."""
    loss: Any
    """(N,) for a `ScoreAttack`, otherwise None."""
    left: int
    """How many more candidates the budget allows."""


Search = Generator[Array, Answer, Array | None]
"""Yields candidates (N, C, H, W) in [0, 1] and receives their `Answer`. It may return a last image to judge."""


def drive(attack: Searching, meter: Meter, search: Callable[[Sample], Search]) -> list[Array | None]:
    """Each sample's example: its first success, else the image its search returned, else its lowest loss."""
    return _Driver(attack, meter, search).run()


class _Driver(Driver[Array, Array]):
    def __init__(self, attack: Searching, meter: Meter, search: Callable[[Sample], Search]) -> None:
        super().__init__(meter, map(search, meter.samples), attack.repeats)
        self.attack, self.meter = attack, meter

    def _check(self, owner: int, block: Array) -> None:
        if block.shape[1:] != self.meter.samples[owner].image.shape or not len(block):
            raise ValueError(f"a search must yield (N, C, H, W) candidates, not {block.shape}")

    def _bytes(self, owner: int, block: Array) -> int:
        return block.nbytes

    def _ask(self, blocks: dict[int, Array]) -> None:
        meter = self.meter
        x = np.concatenate(list(blocks.values()), dtype=np.float32)
        owners = np.repeat(list(blocks), [len(block) for block in blocks.values()])
        labels, fooled, scores, loss, hits = self._averaged(owners, x)
        successes = np.flatnonzero(hits)
        finished = set(owners[successes].tolist())
        improved = set() if loss is None else set(owners[loss < meter.lowest[owners]].tolist())
        end = 0
        for owner, block in blocks.items():
            rows = slice(end, end + len(block))
            end = rows.stop
            if owner in finished and self._believe(owner, x[successes[owners[successes] == owner][0]]):
                continue
            if owner in improved:
                self._keep_lowest(owner, x[rows], loss[rows])
            if self._listening(owner):
                self.answers[owner] = Answer(
                    fooled[rows],
                    labels[rows],
                    None if scores is None else scores[rows],
                    None if loss is None else loss[rows],
                    meter.left(owner) // self.repeats,
                )

    def _averaged(self, owners: Array, x: Array) -> tuple[Array, Array, Any, Any, Array]:
        """Labels, fooled, scores, loss and hits, each over `repeats` answers to the same row."""
        meter, k = self.meter, self.repeats
        if k > 1:
            owners, x = owners.repeat(k), x.repeat(k, axis=0)
        reply, scores, loss = meter.query(owners, to_device(x, meter.device)), None, None
        if reply.scores is not None:
            scores = reply.scores.cpu().numpy()
        if self.attack.reads_scores:
            goals = to_device(meter.goals[owners], meter.device)
            loss = self.attack.measure(reply.scores, goals, meter.threat.target is not None).cpu().numpy()
        if k == 1:
            return reply.labels, reply.fooled, scores, loss, reply.hits

        def mean(values: Any) -> Any:
            return None if values is None else values.reshape(-1, k, *values.shape[1:]).mean(axis=1)

        labels = np.array([np.bincount(votes - REJECTED).argmax() + REJECTED for votes in reply.labels.reshape(-1, k)])
        return labels, mean(reply.fooled) > 0.5, mean(scores), mean(loss), mean(reply.hits) > 0.5

    def _believe(self, owner: int, candidate: Array) -> bool:
        """Whether a success stands when asked again. The first disagreements end the asking early."""
        meter = self.meter
        asks = min(self.attack.confirm, meter.left(owner))
        misses = 0
        for _ in range(asks):
            misses += not meter.ask(np.array([owner]), candidate[None]).fooled[0]
            if misses > asks // 5 or owner in meter.errors:
                return False
        self.examples[owner] = candidate.copy()
        return True

    def _keep_lowest(self, owner: int, x: Array, loss: Array) -> None:
        threat, row = self.meter.threat, int(loss.argmin())
        if threat.distance(x[row : row + 1], self.meter.samples[owner].image)[0] <= threat.radius:
            self.meter.lowest[owner], self.examples[owner] = loss[row], x[row].copy()

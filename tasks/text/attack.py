"""The contracts of a text attack: batched, or one sample at a time under the driver."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import ClassVar

from quintain.core.spec import Entry
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.querying.driver import Driver
from quintain.tasks.text.edits import Edits
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.victims.victim import Victim


@dataclass(slots=True)
class Answer:
    """The model's answer to each candidate of one yield."""

    margins: Array
    """The lower, the nearer the victim is to a wrong answer."""
    fooled: Array
    left: int
    """How many more candidates the budget allows."""


Search = Generator[list[Edits], Answer, None]
"""Yields candidates, each as its edits, and receives their `Answer`. Edits that only measure go in a `Probe`."""


class Attack(Entry):
    """Edits a batch of texts. The meter counts its calls and the judge grades its results."""

    kind = "text-attack"
    loads_model: ClassVar[bool] = False
    """Whether it must run on a host's device, beside a model of its own."""
    chinese_only: ClassVar[bool] = False
    """Whether it edits nothing but Chinese, unless the `lexicon` gives it other substitutes."""

    surrogate: Victim | None = None
    """Craft on this victim, and show only the result to the campaign's: a transfer attack."""

    @property
    def gradients(self) -> bool:
        """Whether it needs the victim's gradients, and not only its scores."""
        return False

    @property
    def preparation(self) -> Ref | None:
        """A step that queried the victim beforehand. Its `queries` output is reported apart from the budget."""
        return None

    def prepare(self, setting: Setting) -> "Attack":
        """Check the setting and schedule any steps that must come first; return the attack that reads them."""
        return self

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        """The edits to show the judge, by each sample's index in `meter.samples`."""
        raise NotImplementedError


class QueryAttack(Attack):
    """An attack written for one text. The driver batches the searches and ends each when it succeeds."""

    def search(self, sample: Sample, budget: int) -> Search:
        raise NotImplementedError

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        return drive(meter, (self.search(sample, meter.budget) for sample in meter.samples))


def drive(meter: Meter, searches: Iterable[Search]) -> dict[int, Edits]:
    _Driver(meter, searches).run()
    return meter.found


class _Driver(Driver[list[Edits], Edits]):
    def __init__(self, meter: Meter, searches: Iterable[Search]) -> None:
        super().__init__(meter, searches)
        self.meter = meter

    def _check(self, owner: int, block: list[Edits]) -> None:
        if not block or not all(isinstance(edits, tuple) for edits in block):
            raise ValueError("a search must yield a list of candidates, each a tuple of (start, end, replacement)")

    def _bytes(self, owner: int, block: list[Edits]) -> int:
        return 32 * len(self.meter.samples[owner].text) * len(block)

    def _ask(self, blocks: dict[int, list[Edits]]) -> None:
        owners = [owner for owner, block in blocks.items() for _ in block]
        margins, fooled = self.meter.ask(owners, [edits for block in blocks.values() for edits in block])
        end = 0
        for owner, block in blocks.items():
            rows = slice(end, end := end + len(block))
            if self._listening(owner) and owner not in self.meter.found:
                self.answers[owner] = Answer(margins[rows], fooled[rows], self.meter.left(owner))

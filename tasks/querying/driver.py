"""Running one search per sample, and sending their candidates to the meter together."""

from collections.abc import Generator, Iterable
from typing import Any, Protocol, Self

from quintain.core.errors import blames_sample
from quintain.tasks.querying.budget import QueryCounter

_BATCH_BYTES = 2**25


class Candidates(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...


class Driver[Block: Candidates, Example]:
    """Advances the searches in turn and holds each to its budget. A family says how a batch is asked."""

    def __init__(
        self, counter: QueryCounter, searches: Iterable[Generator[Block, Any, Example | None]], repeats: int = 1
    ) -> None:
        self._counter = counter
        self.repeats = min(repeats, counter.budget)
        """The queries that one candidate costs."""
        self.searches = dict(enumerate(searches))
        self.answers: dict[int, Any] = dict.fromkeys(self.searches)
        """What to send next to each search that is still going."""
        self.examples: list[Example | None] = [None] * len(self.searches)

    def run(self) -> list[Example | None]:
        while self.answers:
            blocks: dict[int, Block] = {}
            size = 0
            for owner in list(self.answers):
                if (block := self._advance(owner)) is not None:
                    blocks[owner] = block
                    size += self._bytes(owner, block) * self.repeats
                if size >= _BATCH_BYTES:
                    self._ask(blocks)
                    blocks, size = {}, 0
            if blocks:
                self._ask(blocks)
        return self.examples

    def _advance(self, owner: int) -> Block | None:
        """The search's next candidates, or None once it is over."""
        try:
            block = self.searches[owner].send(self.answers.pop(owner))
            self._check(owner, block)
        except StopIteration as end:
            if end.value is not None:
                self.examples[owner] = end.value
        except Exception as error:
            if not blames_sample(error):
                raise
            self._counter.errors[owner] = f"the attack raised {error!r}"
        else:
            allowed = self._counter.left(owner) // self.repeats
            if len(block) > allowed:
                del self.searches[owner]  # It gets no answer to half a question, but the half may succeed.
            return block[:allowed] if allowed else None
        return None

    def _listening(self, owner: int) -> bool:
        """Whether a search is to be given its answer."""
        return owner in self.searches and owner not in self._counter.errors

    def _check(self, owner: int, block: Block) -> None:
        """Raise if a search has yielded something other than candidates."""
        raise NotImplementedError

    def _bytes(self, owner: int, block: Block) -> int:
        raise NotImplementedError

    def _ask(self, blocks: dict[int, Block]) -> None:
        """Query the meter, keep any `examples`, and leave `answers` for the searches that go on."""
        raise NotImplementedError

"""Average precision under Hamming ranking. Distances take only bits + 1 values, so items are counted, not sorted."""

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from scipy import special

from quintain.core.spec import Spec
from quintain.core.steps import Array


def packed(flags: Array) -> Array:
    """(rows, n) booleans as (words, rows) integers, in the narrowest words that leave one or few."""
    size = min(8, 1 << (-(-flags.shape[1] // 8) - 1).bit_length())
    octets = np.packbits(flags, axis=1)
    return np.ascontiguousarray(np.pad(octets, ((0, 0), (0, -octets.shape[1] % size))).view(f"u{size}").T)


def distances(codes: Array, query: Array) -> Array:
    """The Hamming distance from one packed code, (words,), to each of (words, rows)."""
    total = np.bitwise_count(codes[0] ^ query[0]).astype(np.uint8 if len(query) == 1 else np.int16, copy=False)
    for words, word in zip(codes[1:], query[1:], strict=True):
        total += np.bitwise_count(words ^ word)
    return total  # type: ignore[no-any-return]


def sharing(labels: Array, query: Array) -> Array:
    """Whether each of the packed label sets has a label of the query's."""
    return functools.reduce(np.bitwise_or, (words & word for words, word in zip(labels, query, strict=True))) != 0  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Ties:
    """The items at each distance that has any, nearest first."""

    items: Array
    hits: Array

    @staticmethod
    def of(distance: Array, relevant: Array) -> "Ties":
        # Torch counts bytes as they are, where NumPy would first widen them.
        counts = torch.bincount(torch.from_numpy(distance + distance + relevant.view(np.uint8))).numpy()
        pairs = np.append(counts, [0] * (len(counts) % 2)).astype(np.int64).reshape(-1, 2)
        pairs = pairs[pairs.any(axis=1)]
        return Ties(pairs.sum(axis=1), pairs[:, 1])

    def hits_within(self, ranks: Array) -> Array:
        """The expected number of relevant items in the first so many."""
        return np.interp(ranks, np.append(0, self.items.cumsum()), np.append(0, self.hits.cumsum()))  # type: ignore[no-any-return]


class Convention(Spec):
    """Which of the field's definitions of average precision is meant. A query with no relevant item scores 0."""

    convention: Literal["all", "top-k", "first-k"] = "all"
    """Average over every relevant item, over those among the top k results, or over the first k relevant ones."""
    k: int | None = Field(None, ge=1)
    """By default 5,000 for `top-k` and 50 for `first-k`."""
    ties: Literal["expected", "order"] = "expected"
    """The mean over all orders of equally distant items, or the database's order, as most published code has it."""

    @property
    def cut(self) -> int:
        return self.k or (5000 if self.convention == "top-k" else 50)

    @property
    def title(self) -> str:
        counted = {
            "all": "all relevant items",
            "top-k": f"the relevant items in the top {self.cut}",
            "first-k": f"the first {self.cut} relevant items",
        }
        return f"{counted[self.convention]}, {'averaged over ties' if self.ties == 'expected' else 'in database order'}"

    def average_precision(self, distance: Array, relevant: Array) -> float:
        if self.ties == "order":
            ranks = np.flatnonzero(relevant[np.argsort(distance, kind="stable")]) + 1
            if self.convention != "all":
                ranks = ranks[ranks <= self.cut] if self.convention == "top-k" else ranks[: self.cut]
            return float((np.arange(1, len(ranks) + 1) / ranks).mean()) if len(ranks) else 0.0
        ties = Ties.of(distance, relevant)
        items, hits = ties.items, ties.hits
        ahead, found = items.cumsum() - items, hits.cumsum() - hits
        sums = _precisions(ahead, found, items, hits)
        counted = (items if self.convention == "top-k" else hits).cumsum()
        if self.convention == "all" or counted[-1] <= self.cut:
            return float(sums.sum() / max(1, hits.sum()))
        edge = int(np.searchsorted(counted, self.cut))  # The tie in which the count is reached.
        before, tie = float(sums[:edge].sum()), (int(ahead[edge]), int(found[edge]), int(items[edge]), int(hits[edge]))
        return _top(before, *tie, self.cut) if self.convention == "top-k" else _first(before, *tie, self.cut)


def _precisions(ahead: Array | int, found: Array | int, items: Array | int, hits: Array) -> Array:
    """The expected sum of precisions at a tie's hits, when `ahead` items with `found` hits precede it.

    McSherry and Najork, "Computing information retrieval performance measures efficiently in the presence of tied
    scores", ECIR 2008, with the sum over places written as harmonic numbers.
    """
    slope = (hits - 1) / np.maximum(items - 1, 1)
    harmonic = special.digamma(ahead + items + 1) - special.digamma(ahead + 1)
    return hits / items * ((found + 1 - slope * (ahead + 1)) * harmonic + slope * items)  # type: ignore[no-any-return]


def _top(before: float, ahead: int, found: int, items: int, hits: int, k: int) -> float:
    """The hits among the tie's first places are hypergeometric; given their number, they are a smaller tie."""
    taken = k - ahead
    inside = np.arange(max(0, taken - (items - hits)), min(hits, taken) + 1)
    chance = np.exp(_log_choose(hits, inside) + _log_choose(items - hits, taken - inside) - _log_choose(items, taken))
    return float(chance @ ((before + _precisions(ahead, found, taken, inside)) / np.maximum(found + inside, 1)))


def _first(before: float, ahead: int, found: int, items: int, hits: int, k: int) -> float:
    """The misses ahead of the tie's i-th hit are negative hypergeometric. A tail of under 1e-15 is left out."""
    wanted, misses = k - found, items - hits
    reach = int((wanted + 10 * wanted**0.5 + 30) * (items + 1) / (hits + 1))
    skipped, total = np.arange(min(misses, reach) + 1), before
    logs = _log_factorials(1 << items.bit_length())
    shared = -logs[skipped] - logs[misses - skipped] - _log_choose(items, hits)
    for hit in range(1, wanted + 1):
        place = skipped + hit
        chance = np.exp(shared + logs[place - 1] - logs[hit - 1] + logs[items - place] - logs[hits - hit])
        total += (found + hit) * float(chance @ (1 / (ahead + place)))
    return total / k


def _log_choose(n: int, k: Array | int) -> Array:
    logs = _log_factorials(1 << n.bit_length())
    return logs[n] - logs[k] - logs[n - k]  # type: ignore[no-any-return]


@functools.cache
def _log_factorials(count: int) -> Array:
    return special.gammaln(np.arange(count) + 1)  # type: ignore[no-any-return]

"""MAP at the size of NUS-WIDE, beside the per-query argsort loop of the field's code.

    python benchmarks/retrieval_map.py

Codes are noisy functions of random label sets. Times are CPU times on one thread, and include packing the bits.
"""

import argparse
import resource
import time

import numpy as np

from quintain.tasks.retrieval.ranking import Convention, distances, packed, sharing


def with_argsort(codes, labels, queries, wanted, kind=None) -> np.ndarray:
    codes, queries = (2 * each.astype(np.float32) - 1 for each in (codes, queries))
    labels, wanted = labels.astype(np.float32), wanted.astype(np.float32)
    found = []
    for query, own in zip(queries, wanted, strict=True):
        order = np.argsort(0.5 * (len(query) - codes @ query), kind=kind)
        ranks = np.flatnonzero((labels @ own > 0)[order]) + 1
        found.append((np.arange(1, len(ranks) + 1) / ranks).mean() if len(ranks) else 0)
    return np.array(found)


def with_counts(codes, labels, queries, wanted, **settings) -> np.ndarray:
    metric, codes, labels = Convention(**settings), packed(codes), packed(labels)
    pairs = zip(packed(queries).T, packed(wanted).T, strict=True)
    return np.array([metric.average_precision(distances(codes, query), sharing(labels, own)) for query, own in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=2100)
    parser.add_argument("--items", type=int, default=193_734)
    parser.add_argument("--bits", type=int, default=32)
    given = parser.parse_args()
    rng, count = np.random.default_rng(0), given.items + given.queries
    labels = rng.random((count, 21), np.float32) < 0.1
    codes = labels @ rng.standard_normal((21, given.bits), np.float32) > rng.standard_normal(
        (count, given.bits), np.float32
    )
    database, queries = (codes[: given.items], labels[: given.items]), (codes[given.items :], labels[given.items :])

    def timed(function, **settings):
        start = time.process_time()
        return function(*database, *queries, **settings).mean(), time.process_time() - start

    ours = {name: timed(with_counts, convention=name) for name in ("all", "top-k", "first-k")}
    print(f"peak memory of the process so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
    value, baseline = timed(with_argsort)
    print(f"argsort loop     MAP {value:.6f} {baseline:6.2f} s")
    for name, (value, seconds) in ours.items():
        print(f"counts, {name:8} MAP {value:.6f} {seconds:6.2f} s {baseline / seconds:5.1f}×")
    few = [part[:50] for part in queries]
    gap = np.abs(with_counts(*database, *few, ties="order") - with_argsort(*database, *few, kind="stable")).max()
    print(f"largest difference from a stable argsort, with `ties: order`, on 50 queries: {gap:.1e}")


if __name__ == "__main__":
    main()

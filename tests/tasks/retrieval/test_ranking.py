import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quintain.core.summary import Summary
from quintain.tasks.querying.review import Review
from quintain.tasks.retrieval.ranking import Convention, Ties, distances, packed, sharing
from quintain.tasks.retrieval.summary import SAMPLES, bootstrap, summarise
from quintain.tasks.retrieval.threat import Threat

CONVENTIONS = ("all", "top-k", "first-k")


def naive(relevance, convention, k):
    precisions = []
    for rank, hit in enumerate(relevance, 1):
        if hit and not (convention == "top-k" and rank > k) and not (convention == "first-k" and len(precisions) == k):
            precisions.append((len(precisions) + 1) / rank)
    return sum(precisions) / len(precisions) if precisions else 0


@pytest.mark.parametrize("ties", ["expected", "order"])
def test_the_three_conventions_on_a_worked_example(ties):
    distance, relevant = np.arange(4, dtype=np.uint8), np.array([True, False, True, True])
    found = [Convention(convention=c, k=2, ties=ties).average_precision(distance, relevant) for c in CONVENTIONS]
    assert found == pytest.approx([29 / 36, 1, 5 / 6])


@pytest.mark.parametrize("convention", CONVENTIONS)
@given(items=st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=7), k=st.integers(1, 5))
def test_expected_precision_is_the_mean_over_every_order_of_the_database(convention, items, k):
    distance, relevant = np.array([d for d, _ in items], np.uint8), np.array([r for _, r in items])
    orders = [[r for _, r in sorted(order, key=lambda item: item[0])] for order in itertools.permutations(items)]
    metric = Convention(convention=convention, k=k)
    assert metric.average_precision(distance, relevant) == pytest.approx(
        np.mean([naive(o, convention, k) for o in orders])
    )
    assert metric.replace(ties="order").average_precision(distance, relevant) == pytest.approx(
        naive(orders[0], convention, k)
    )


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_large_ties_agree_with_shuffling_and_ignore_it(convention):
    rng = np.random.default_rng(0)
    distance = rng.binomial(4, 0.6, 4000).astype(np.uint8)
    relevant = rng.random(4000) < 0.25 / (1 + distance)
    metric, orders = Convention(convention=convention, k=50), [rng.permutation(4000) for _ in range(400)]
    drawn = [metric.replace(ties="order").average_precision(distance[o], relevant[o]) for o in orders]
    (exact,) = {metric.average_precision(distance[o], relevant[o]) for o in orders[:5]}
    assert exact == pytest.approx(np.mean(drawn), abs=4 * np.std(drawn) / 20)


@pytest.mark.parametrize("bits", [2, 16, 24, 32, 48, 64, 65, 128, 300])
def test_packed_distances_and_labels_are_the_plain_ones(bits):
    rng = np.random.default_rng(bits)
    flags = rng.random((50, bits)) < 0.5
    flags[1] = ~flags[0]
    found = distances(packed(flags), packed(flags)[:, 0])
    assert found.tolist() == (flags != flags[0]).sum(axis=1).tolist()
    assert Ties.of(found, found == bits).hits[-1] == (found == bits).sum()
    sparse = rng.random((50, bits)) < bits**-0.5
    assert sharing(packed(sparse), packed(sparse)[:, 0]).tolist() == (sparse & sparse[0]).any(axis=1).tolist()


@pytest.mark.parametrize(
    ("batches", "interval"),
    # Student's t is 3.1824 at three degrees of freedom, and the standard error of the four readings is √(5/12).
    [([10.0], (None, None)), ([10.0, 11.0, 12.0, 13.0], (9.4457, 13.5543))],
)
def test_a_purifiers_time_counts_each_batch_as_one_reading(batches, interval):
    rows = [{"sample": i, "outcome": "skipped", "purify_ms": ms} for i, ms in enumerate(batches * 8)]
    output = summarise(pa.Table.from_pylist(rows, SAMPLES), Review([], []))
    [found] = Summary.model_validate_json(output["summary"]).metrics
    assert (found.value, found.n) == (np.mean(batches), len(rows))
    assert (found.low, found.high) == pytest.approx(interval, abs=1e-3)
    assert "purify_ms" not in output["scores"].column_names, "`compare` would pair the queries as independent"


def test_the_bootstrap_interval_has_the_width_of_the_normal_one():
    values = np.random.default_rng(0).random(400)
    found = bootstrap("map", values)
    assert found.high - found.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_shares_are_nested_and_close_to_exact():
    small, large = (Threat(share=share).attacked(200, 3) for share in (0.3, 0.7))
    assert (large | ~small).all() and abs(small.sum() - 60) <= 2 and abs(large.sum() - 140) <= 2
    assert Threat(share=0.3).attacked(50, 3).tolist() == small[:50].tolist()

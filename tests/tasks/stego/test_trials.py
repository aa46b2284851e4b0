import numpy as np
import pytest
from PIL import Image

from quintain.tasks.stego.trials.intervals import CoverError
from quintain.tasks.stego.trials.steps import BagSampler
from quintain.tasks.stego.trials.summary import at_threshold


def test_dealing():
    sampler = BagSampler(users=5, images=10, distinct=False, seed=0)
    trials = [sampler.draw(number, [np.arange(50)]) for number in range(200)]
    assert np.bincount([trial.guilty for trial in trials]).min() > 20
    # With replacement, ten covers of fifty are all different in 38% of bags.
    assert np.mean([len(set(bag)) == 10 for trial in trials for bag in trial.bags]) == pytest.approx(0.38, abs=0.05)
    few, more = (trials[0].guilty_bag(50, hidden) >= 50 for hidden in (3, 7))
    assert (few.sum(), more.sum(), (few & more).sum()) == (3, 7, 3)
    assert sorted(sampler.replace(distinct=True).draw(0, [np.arange(50)]).bags.ravel()) == list(range(50))


def test_intervals_cover_the_truth_where_binomial_ones_do_not():
    """Each photograph gives two equal tiles, and a payload raises a few images' evidence by a lot."""
    rng, users, images, trials = np.random.default_rng(0), 10, 40, 600

    def pool(photos):
        covers = rng.normal(size=photos)
        return np.repeat(covers, 2), np.repeat(covers + rng.gamma(0.2, 1.4, photos), 2)

    def hits(covers, stegos, count):
        bags = rng.integers(len(covers), size=(count, users, images))
        return int((stegos[bags[:, 0]].mean(1) > covers[bags[:, 1:]].mean(2).max(1)).sum())

    truth, covered = hits(*pool(200_000), 10_000) / 10_000, []
    for _ in range(120):
        covers, stegos = pool(150)
        count = hits(covers, stegos, trials)
        error = CoverError.estimate(covers, stegos, np.arange(300) // 2, images, images, 0)
        intervals = [each.top1(count, trials, users) for each in (error, CoverError(0, 0, 0))]
        covered.append([each.low <= truth <= each.high for each in intervals])
    widened, binomial = np.mean(covered, axis=0)
    assert 0.88 <= widened <= 0.99 and binomial < 0.5


def test_precision_and_false_positives():
    guilty, innocent = np.arange(10) < 8, np.arange(90) < 2
    precision, false = at_threshold(CoverError(2, 0.1, 0.1), guilty, innocent, "x")
    assert (precision.value, precision.n, false.value, false.n) == (pytest.approx(0.8), 10, 2 / 90, 90)
    assert 0 < precision.low < 0.8 < precision.high < 1
    assert at_threshold(CoverError(2, 0.1, 0.1), guilty & False, innocent & False, "x")[0].value is None


def test_each_user_has_a_source_of_their_own():
    sources = np.split(np.arange(60), 6)
    bags = BagSampler(users=6, images=10, distinct=False, seed=0).draw(0, sources).bags // 10
    assert (bags == bags[:, :1]).all() and sorted(bags[:, 0]) == list(range(6))


@pytest.mark.slow
def test_a_payload_is_harder_to_find_without_the_flattest_covers(client, stego, photo, tmp_path):
    for seed in range(160):
        Image.fromarray(photo(seed, grain=8 * (seed % 4 > 0))).save(tmp_path / f"{seed}.png")

    def top1(skipped):
        trials = {"count": 40, "users": 10, "images": 12, "skip_flattest": skipped}
        rows = client.run(stego(data={"covers": str(tmp_path)}, detectors="mean-score", trials=trials)).results()
        return next(row["value"] for row in rows.to_pylist() if row["metric"] == "top1_accuracy")

    assert top1(0) > 0.8 and top1(0.4) < 0.5

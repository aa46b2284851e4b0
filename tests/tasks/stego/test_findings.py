import io
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from quintain.tasks.stego.planes import Plane
from quintain.tasks.stego.ranking.findings import examine
from quintain.tasks.stego.ranking.images import Images
from quintain.tasks.stego.ranking.processing import jpeg_trace
from quintain.tasks.stego.ranking.reference import Reference

FEATURES = 60


def images(x):
    """Embedding raises the first feature, which is all that the detector reads."""
    x = x.astype(np.float32)
    return Images(x[:, :1], x, np.zeros(len(x)), np.zeros(len(x)))


def score(vectors, bags):
    return vectors[bags, 0].mean(1)


def reference(rng, covers, domain="spatial"):
    x = rng.normal(size=(covers, FEATURES))
    return Reference(images(x), images(x + np.eye(FEATURES)[0]), np.arange(covers), domain, score, 0)


def finding(x, against, users=10, false_alarms=0.05):
    return examine(images(x), np.arange(len(x)), [against], score, users, false_alarms).finding


@pytest.mark.slow
@pytest.mark.parametrize(("covers", "size", "users"), [(400, 20, 10), (30, 150, 3)])
def test_innocent_folders_name_nobody_at_the_stated_rate(covers, size, users):
    """Also where a user has more images than there are covers, whose own mean is then the larger error."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        against = reference(rng, covers)
        alarms += any(
            finding(rng.normal(size=(size, FEATURES)), against, users, 0.2) == "suspect" for _ in range(users)
        )
    assert 0 < alarms <= 20


def test_one_image_beyond_every_cover_accuses_nobody():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, FEATURES))
    x[:, 0] = [100] + [0] * 19
    assert finding(x, reference(rng, 400)) == "no evidence"


def test_a_raised_score_is_suspect_only_where_all_else_is_like_the_covers():
    rng = np.random.default_rng(0)
    against, embedded = reference(rng, 1000), np.eye(FEATURES)[0]

    def findings(shift, size=50):
        return Counter(finding(rng.normal(size=(size, FEATURES)) + shift, against) for _ in range(40))

    assert findings(embedded)["suspect"] >= 38
    assert findings(embedded + 0.4) == {"unfamiliar": 40}
    assert findings(5 * embedded, size=9)["suspect"] == 0


def test_a_detector_of_jpeg_embedders_neither_accuses_nor_clears_a_raised_score():
    rng = np.random.default_rng(0)
    x, spatial, jpeg = rng.normal(size=(50, FEATURES)), reference(rng, 1000), reference(rng, 1000, "jpeg")
    raised = x + np.eye(FEATURES)[0]
    assert (finding(raised, spatial), finding(raised, jpeg), finding(x, jpeg)) == (
        "suspect",
        "unfamiliar",
        "no evidence",
    )


@pytest.mark.parametrize(
    ("level", "gain", "trace", "expected"),
    [
        (0, 1, 0, "no evidence"),
        (-3, 1, 0, "unfamiliar"),  # The detector would not see a payload in this source.
        (0, 0, 0, "unfamiliar"),
        (1, 1, 0, "unfamiliar"),  # However guilty it looks, no rate of false alarms is known for it.
        (0, 1, np.inf, "unfamiliar"),
    ],
)
def test_another_source_is_cleared_only_where_an_added_payload_shows(level, gain, trace, expected):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, FEATURES)) + 0.6
    x[:, 0] += level - x[:, 0].mean()
    own = replace(images(x), reembedded=images(x + gain).vectors, compression=np.full(len(x), trace))
    found = examine(own, np.arange(len(x)), [reference(rng, 1000)], score, 10, 0.05)
    assert (found.finding, found.p_value) == (expected, None) and found.reason


@pytest.mark.parametrize("quality", [100, 90])
def test_jpeg_leaves_a_trace_even_after_cropping(photo, quality):
    x = photo(0, 128, 128, grain=8)
    Image.fromarray(x).save(file := io.BytesIO(), "JPEG", quality=quality)
    assert jpeg_trace(Plane(x)) < 4 and jpeg_trace(Plane(np.asarray(Image.open(file))[3:, 5:])) > 8

"""Replies as servers really write them are read without a key, or refused where they can be read in two ways."""

import numpy as np
import pytest
from scipy import special

from quintain.core.errors import QuintainError
from quintain.tasks.images.victims.opaque.replies import Places, Reading

NAMES = ("ant", "Bee", "cat", "top dog")
SCORES = [0.1, 0.2, 0.6, 0.1]


def read(reply, **places):
    [found] = (Places(**places) if places else Places.find([reply])).read([reply])
    return found


@pytest.mark.parametrize(
    ("reply", "labels", "scores"),
    [
        (SCORES, None, SCORES),
        ([SCORES], None, SCORES),
        ([0, 0, 1, 0], None, [0, 0, 1, 0]),
        ({"predictions": [SCORES], "model": "v2", "took": 0.03}, None, SCORES),
        ({"label": 2, "probabilities": SCORES}, None, SCORES),
        ({"label": "cat", "confidence": 0.6, "probs": SCORES}, None, SCORES),
        ([0, 1], None, [0, 1]),
        (2, [2], None),
        (2.0, [2], None),
        ("cat", ["cat"], None),
        ({"class_name": "cat", "seconds": 0.03, "request_id": "a1"}, ["cat"], None),
        ({"labels": [2, 1, 0]}, [2, 1, 0], None),
        ({"label": 2, "score": 0.6}, [2], [0.6]),
        ({"label": "cat", "score": 1.0}, ["cat"], [1]),
        ({"label": 2, "confidence": 1}, [2], [1]),
        ({"class_id": 2, "class_name": "cat", "confidence": 0.6}, ["cat"], [0.6]),
        ({"cat": 0.6, "Bee": 0.2}, ["cat", "Bee"], [0.6, 0.2]),
        ({"class_0": 0.6, "class_1": 0.4}, ["class_0", "class_1"], [0.6, 0.4]),
        ([{"label": "cat", "score": 0.6}, {"label": "Bee", "score": 0.2}], ["cat", "Bee"], [0.6, 0.2]),
        ([{"label": "cat", "score": 0.6}], ["cat"], [0.6]),
        ({"result": {"top-5": [{"index": 2, "prob": 0.6}, {"index": 1, "prob": 0.2}]}}, [2, 1], [0.6, 0.2]),
        ({"classes": [1, 0], "scores": [0.6, 0.2]}, [1, 0], [0.6, 0.2]),
        ({"top": [["cat", 0.6], ["Bee", 0.2]]}, ["cat", "Bee"], [0.6, 0.2]),
    ],
)
def test_the_places_are_found(reply, labels, scores):
    assert read(reply) == (labels, scores)


@pytest.mark.parametrize(
    "reply", [{"a": SCORES, "b": SCORES}, {"label": 3, "probabilities": SCORES}, {"status": "ok", "id": "x"}, {}, None]
)
def test_what_is_unclear_is_refused(reply):
    with pytest.raises(QuintainError, match="Set `labels`, `scores` or both"):
        read(reply)


def test_places_that_are_given():
    reply = {"out": [{"n": "cat", "p": 0.6}, {"n": "ant", "p": 0.1}]}
    assert read(reply, labels="out[*].n", scores="out[*].p") == (["cat", "ant"], [0.6, 0.1])
    with pytest.raises(QuintainError, match="lacks its `scores`"):
        read(reply, scores="out[*].q")


def reading(**places):
    return Reading(places=Places(**places), columns=4, names=NAMES, labelled="probabilities")


def test_top_scores_keep_their_values_and_their_order():
    found = reading(scores="@").scores([{"top_dog": 0.7}, {"cat": 0.4, "bee": 0.4}])
    assert special.softmax(found, 1) == pytest.approx(np.array([[0.1, 0.1, 0.1, 0.7], [0.1, 0.4, 0.4, 0.1]]))
    assert found.argmax(1).tolist() == [3, 2]


@pytest.mark.parametrize(
    ("label", "message"), [("cow", "'cow', which is none"), (4, "Set `classes`"), (1.5, "no name")]
)
def test_an_unknown_label_is_never_a_success(label, message):
    with pytest.raises(QuintainError, match=message):
        reading(labels="@").scores([label])

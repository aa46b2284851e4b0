import pytest
from history_kit import held, store

from quintain.db.history import records
from quintain.db.history.leaderboard import leaderboard
from quintain.jobs import Client


@pytest.fixture
def past(tmp_path):
    return Client(home=tmp_path)


def boards(client):
    return [
        [(each.rank, *each.lead.defender.values(), each.lead.score["value"]) for each in board.standings]
        for board in leaderboard(records.records(client.database))
    ]


def test_a_defender_has_its_lowest_figure_under_each_threat_and_no_rank_while_in_doubt(past):
    store(past, {("nes", "sat"): held(90), ("nes", "rnd"): held(50), ("none", "rnd"): held(99)})
    store(past, {("nes", "sat"): held(95)}, eps=1 / 255)
    store(past, {("worst-case", "sat"): held(10), ("nes-adaptive", "sat"): held(15), ("pgd", "sat"): held(20)})
    store(past, {("none", "aaa"): held(99), ("nes", "aaa"): "it broke", ("none", "jpeg"): held(98)})
    store(past, {("nes", "sat"): held(70)}, victim="vit")
    assert boards(past) == [
        [(1, "cnn", "sat", 0.1), (None, "vit", "sat", 0.7), (None, "cnn", "rnd", 0.5)],
        [(None, "cnn", "sat", 0.95)],
    ]


def test_only_defenders_that_met_the_strong_attack_are_ranked_and_ties_share_a_rank(past):
    store(past, {("square", "none"): held(90)}, victim="untried")
    for victim, count in (("a", 40), ("b", 55), ("c", 55)):
        store(past, {("pgd", "none"): held(count)}, victim=victim)
    assert [(rank, victim) for rank, victim, *_ in boards(past)[0]] == [(1, "c"), (1, "b"), (3, "a"), (None, "untried")]


def test_an_attack_with_a_radius_of_its_own_stands_in_that_radiuss_table(past):
    store(past, {("pgd", "none"): held(60), ("pgd-wide", "none"): held(1)})
    found = leaderboard(records.records(past.database))
    assert [(each.protocol["threat.eps"], each.standings[0].verdict.strongest.attacker) for each in found] == [
        (8 / 255, "pgd"),
        (16 / 255, "pgd-wide"),
    ]

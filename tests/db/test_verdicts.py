from history_kit import held, store

from quintain.db.history import records, verdicts
from quintain.jobs import Client


def test_a_defender_is_ranked_by_its_lowest_figure_among_those_under_the_same_threat(tmp_path):
    client = Client(home=tmp_path)
    store(client, {("nes", "sat"): held(90), ("nes", "rnd"): held(50), ("none", "rnd"): held(99)})
    store(client, {("nes", "sat"): held(95)}, eps=1 / 255)
    store(client, {("worst-case", "sat"): held(10), ("nes-adaptive", "sat"): held(15), ("pgd", "sat"): held(20)})
    store(client, {("none", "aaa"): held(99), ("nes", "aaa"): "it broke", ("none", "jpeg"): held(98)})
    store(client, {("nes", "sat"): held(70)}, victim="vit")

    main, other = verdicts.leaderboard(records.records(client.database))
    assert [
        (*each.lead.defender.values(), each.lead.score["value"], each.verdict.strongest.attacker, each.untested)
        for each in main.standings
    ] == [
        ("vit", "sat", 0.7, "nes", True),
        ("cnn", "rnd", 0.5, "nes", True),
        ("cnn", "sat", 0.1, "nes-adaptive", False),
    ]
    assert [each.lead.score["value"] for each in other.standings] == [0.95]

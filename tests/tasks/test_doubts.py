"""Which doubts an attack raises, which of them reach the worst case, and where they are shown."""

import json
from pathlib import Path

import pytest
from history_kit import cli

from quintain.db import mirror

FAMILY = Path(__file__).parents[1] / "scripted_family.py"
WHITE, ADAPTIVE = {"white_box": True}, {"adaptive": True}
DEFENDED = {"defenses": [{"name": "script", "label": "guard"}]}
BESIDE_NONE = {"defenses": [{"name": "script", "label": "guard"}, "none"]}


def run(client, *attacks, **keys):
    listed = [
        {"name": "script", "label": f"a{i}", "letters": each[0], **dict(*each[1:])} for i, each in enumerate(attacks)
    ]
    return client.run({"family": "scripted", "plugins": [str(FAMILY)], "attacks": listed, **keys}).id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attacks", "keys", "wanted"),
    [
        ([("sfff",)], {}, None),
        ([("szzz", WHITE)], {}, "gradient of zero"),
        ([("szzz", WHITE), ("sfff",)], {}, "gradient of zero"),
        ([("szzz", WHITE), ("sfff", WHITE)], {}, None),
        ([("szzs", WHITE), ("fssf",)], {}, None),
        ([("szzz", WHITE | ADAPTIVE), ("sfff", WHITE)], DEFENDED, "gradient of zero"),
        ([("sddd", WHITE), ("sfff", WHITE)], {}, "no counter got through"),
        ([("iiii",)], {}, "nothing to try"),
        ([("iiii",), ("ffff",)], {}, None),
        ([("i" + "f" * 99,)], {}, None),
        ([("f" * 12, WHITE), ("s" * 9 + "fff",)], {}, "Black-box attacks beat"),
        ([("f" * 12, WHITE), ("s" * 9 + "fff",), ("s" * 9 + "fff", WHITE)], {}, None),
        ([("sfef",)], {}, "ended in error"),
        ([("sfff",)], DEFENDED, "No adaptive attack"),
        ([("sfff",), ("ffff", ADAPTIVE)], DEFENDED, None),
        ([("ffff", ADAPTIVE)], BESIDE_NONE, "even without the defense"),
        ([("ffff", ADAPTIVE), ("ffff", {"undefended": "ssss"})], BESIDE_NONE, "even without the defense"),
        ([("ffff", ADAPTIVE | {"undefended": "ssss"}), ("ffff",)], BESIDE_NONE, None),
    ],
)
def test_the_doubts_of_a_verdict(client, attacks, keys, wanted):
    doubts = client.cells(run(client, *attacks, **keys))[0]["doubts"]
    assert len(doubts) == bool(wanted) and all(wanted in doubt for doubt in doubts), doubts


def test_a_doubt_is_shown_wherever_the_figure_is(client, tmp_path):
    campaign = run(client, ("szzz", WHITE), ("sfff",), name="masked")
    shown = cli(client, "results", campaign).stdout
    assert "oblivious, in doubt" in shown and "On 3 samples that held, the attack met a gradient of zero" in shown
    assert shown.splitlines()[-1] == (
        "The robust accuracy of model without a defense is 75.0% [30.1, 95.4] (n = 4) in the worst case over 2 attacks "
        "(0.1), against 100.0% unattacked; the figure is in doubt."
    )
    asked = (["results", campaign], ["history", "--name", "masked"], ["compare", campaign, campaign])
    for words in (*asked, ["query", f"FROM metrics WHERE campaign = '{campaign}'"]):
        rows = json.loads(cli(client, *words, "--json").stdout)
        doubted = {row["attack"] for row in rows if row["doubts"] and row["metric"] == "robust_accuracy"}
        assert doubted == {"worst-case", "a0"} and not any(r["doubts"] for r in rows if r["metric"] == "clean_accuracy")
    assert all(cli(client, *words, "--markdown").stdout.count("in doubt") == 2 for words in asked)

    tracking = mirror.Mirror(client.database, client.settings.mlflow_uri, client.settings.home)
    tracking.drain()
    tags = [tracking.client.get_run(cell["mlflow_run"]).data.tags for cell in client.cells(campaign)]
    assert [each["quintain.in_doubt"] for each in tags] == ["true", "true", "false"]
    assert "gradient of zero" in tags[0]["mlflow.note.content"]


def test_a_defense_in_doubt_is_not_called_better_than_none(client):
    letters = {"undefended": "s" * 30}
    doubted, sound = (
        client.verdicts(run(client, ("f" * 30, letters | own), **BESIDE_NONE))[0] for own in ({}, ADAPTIVE)
    )
    assert "better" not in doubted and doubted.endswith("the figure is in doubt.")
    assert "that is better than no defense, at +100.0 pt" in sound


@pytest.mark.slow
def test_no_trial_wins_a_search_by_making_an_attack_fail(client):
    attacks = [{"name": "script", "label": "weak", "letters": "f" * 24}, {"name": "script", "letters": "s" * 24}]
    campaign = {"family": "scripted", "plugins": [str(FAMILY)], "attacks": attacks}

    def search(*choices):
        space, objective = {"attacks.1.letters": {"choice": choices}}, {"metric": "robust_accuracy", "mode": "max"}
        return client.search(
            {"campaign": campaign, "space": space, "objective": objective, "algorithm": "grid"}
        ).findings()

    found = search("x" * 24, "sf" * 12)
    assert [(trial["value"], bool(trial["doubts"])) for trial in found["trials"]] == [(1, True), (0.5, False)]
    assert found["best"]["number"] == 1 and "The winner is better" in found["verdict"]
    alone = search("x" * 24)
    assert "better" not in alone["verdict"] and "did not finish" in alone["doubts"][0]

"""The history reads a family that it has never heard of by what that family declares."""

import pytest
from history_kit import cli

from quintain.jobs import Client

FAMILY = """
from quintain.core import metrics
from quintain.core.campaign import Campaign, Cell, Roles
from quintain.core.steps import Step
from quintain.core.summary import Summary


class Count(Step, name="spam.count"):
    missed: int

    def run(self, context):
        found = [metrics.rate("missed", self.missed, 100, "lower"), metrics.mean("bit_rate", [0.25, 0.75])]
        return Summary(metrics=found).output()


class Spam(Campaign, family="spam"):
    headline = "missed"
    roles = Roles(victim="filter", attack="trick", defense=None, threat=("{words} words", "in {language}"))

    def expand(self, planner):
        for trick, missed in (("typos", 10), ("padding", 60)):
            yield Cell(
                coordinates={"filter": "bayes", "trick": trick, "inbox": "work"},
                knowledge="oblivious",
                params={"threat": {"words": 3}},
                summary=planner.add(Count(missed=missed), trick),
            )
"""


@pytest.mark.slow
def test_a_family_of_ones_own(tmp_path):
    (tmp_path / "spam.py").write_text(FAMILY)
    client = Client(home=tmp_path / "home", executor="inline")
    client.run({"name": "mail", "family": "spam", "plugins": str(tmp_path / "spam.py")})

    assert client.history(strongest=True, metric="missed")["trick"].to_pylist() == ["padding", "typos"]
    assert client.history(attack="typos", victim="bayes", metric="missed")["value"].to_pylist() == [0.1]
    shown = cli(client, "history").stdout
    assert "defender: bayes, under: 3 words · inbox work" in shown and "60.0%" in shown
    assert "0.500" in cli(client, "results", "mail").stdout, "a name makes nothing a percentage"
    client.report("mail", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Trick × filter" in page and "<b>60.0%</b>" in page.partition('class="headline"')[2][:100]

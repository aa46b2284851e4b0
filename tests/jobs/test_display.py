"""Tables on a terminal."""

import re

import pytest
from history_kit import cli, held, store
from rich.cells import cell_len
from rich.console import Console

from quintain.jobs import Client
from quintain.jobs.output import display


@pytest.fixture(params=[60, 80, 120])
def width(request, monkeypatch):
    monkeypatch.setattr(display, "console", lambda stderr=False: Console(markup=False, width=request.param))
    return request.param


def test_no_word_or_interval_is_broken_and_each_part_names_its_rows(width, capsys):
    metrics = {f"metric {number}": f"{number}0.0% [{number}.25, 100.0]" for number in range(12)}
    display.table([{"attack": attack, **metrics} for attack in ("random-substitution", "同音字")])
    shown = capsys.readouterr().out
    assert max(map(cell_len, shown.splitlines())) <= width
    assert all(shown.count(f"[{number}.25, 100.0]") == 2 for number in range(12))
    assert shown.count("random-substitution") == shown.count("同音字") == len(re.findall("─+", shown)) > 1


def test_a_row_of_the_history_stays_whole_beside_its_figure(width, tmp_path):
    past = Client(home=tmp_path)
    ids = [store(past, {("pgd", name): held(40)}, name, eps=eps) for name, eps in (("sat", 0.1), ("rnd", 0.2))]
    shown = cli(past, "history").stdout
    assert all(re.search(rf"{campaign} .* 40.0%", shown) for campaign in ids)
    assert shown.count("[30.9, 49.8]") == 2


def test_a_failed_campaign_says_what_to_do_next(tmp_path):
    past = Client(home=tmp_path)
    campaign = store(past, {("pgd", "none"): "It broke."})
    assert f"quintain resume {campaign}" in cli(past, "wait", campaign, status=1).stderr

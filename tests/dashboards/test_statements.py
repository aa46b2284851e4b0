"""What the pages say of the figures is true."""

import datetime
import json
import re
import time

import pytest
from engine_kit import bowl_search
from history_kit import DIGITS, cli, held, store
from playwright.sync_api import expect

from quintain.jobs import Client

expect.set_options(timeout=30_000)

RND = {
    ("worst-case", "rnd"): held(56),
    ("square", "rnd"): held(80),
    ("square-adaptive", "rnd"): held(66),
    ("pgd", "rnd"): held(60),
    ("square-adaptive", "none"): held(10),
}


@pytest.fixture
def past(tmp_path):
    return Client(home=tmp_path)


def facts(card):
    return dict(zip(card.locator("dt").all_inner_texts(), card.locator("dd").all_inner_texts(), strict=True))


def test_a_card_gives_each_attack_its_own_figure_and_knowledge(past, serve, page):
    page.goto(f"{serve(past)}/campaigns/{store(past, RND)}")
    card = page.locator(".verdict").first
    assert facts(card) == {
        "Unattacked": "99.0% [94.6, 99.8]",
        "Threat": "linf 8/255",
        "Worst case": "per sample, over 3 attacks adaptive",
        "Strongest": "pgd, 60.0% oblivious",
        "Against none": "better +46.0 pt [+35.1, +55.1]",
    }
    expect(card.locator(".sentence")).to_contain_text(
        "cnn behind rnd is 56.0% [46.2, 65.3] (n = 100) in the worst case"
    )


def test_a_swept_card_names_the_worst_case_and_has_every_fact(past, serve, page):
    campaign = store(past, {(*key, ("eps", eps)): scores for eps in (0.1, 0.2) for key, scores in RND.items()})
    page.goto(f"{serve(past)}/campaigns/{campaign}")
    row = page.locator(".verdict tr").first
    for fact in (
        "linf 0.1",
        "worst case over 3 attacks, adaptive",
        "56.0%",
        "99.0% unattacked, n = 100",
        "none: better",
    ):
        expect(row).to_contain_text(fact)
    expect(row).not_to_contain_text("pgd")


def test_the_leaderboard_ranks_like_with_like(past, serve, page):
    store(past, {("pgd", "none"): held(70), ("pgd-wide", "none"): held(1)}, eps=4 / 255)
    store(past, {("square", "none"): held(90)}, victim="untried", eps=4 / 255)
    store(past, {("pgd", "none"): held(95)}, victim="masked", eps=4 / 255, doubts={"pgd": ["It is masked."]})
    page.goto(serve(past) + "/leaderboard")
    narrow, wide = page.locator(".board").all()
    expect(narrow.locator("h2")).to_contain_text("digits/test.npz · linf 4/255")
    expect(narrow.locator("tbody td.rank")).to_have_text(["1", "–", "–"])
    expect(narrow.locator("tbody tr")).to_contain_text(["70.0%", "In doubt: It is masked.", "has not met pgd"])
    expect(narrow).not_to_contain_text("pgd-wide")
    expect(wide.locator("tbody tr")).to_contain_text(["1.0%"])
    page.get_by_label("threat").fill("16/255")
    page.get_by_text("Show").click()
    expect(page.locator(".board")).to_have_count(1)


def test_the_history_tells_models_apart_and_finds_the_best_defense(past, serve, page):
    store(past, {("pgd-adaptive", "sat"): held(40), ("nes", "sat"): held(90), ("nes", "rnd"): held(95)})
    store(past, {("pgd-adaptive", "jpeg"): held(50)}, data_name="other/x.parquet")
    store(past, {("pgd-adaptive", "sat"): held(30)}, data={"test": DIGITS, "train": "more"})
    address = serve(past)
    page.goto(f"{address}/history?best=on")
    expect(page.locator("tbody .figure b")).to_have_text(["50.0%", "40.0%", "30.0%", "95.0%"])
    expect(page.locator("tbody tr")).to_contain_text(["other/x.parquet", "digits", "data.train more", "in doubt"])
    page.goto(f"{address}/history?data=other")
    expect(page.locator("tbody .figure b")).to_have_text(["50.0%"])


def test_a_search_says_what_it_measured_and_shows_the_defaults(client, serve, page):
    objective = {"metric": "score", "mode": "max", "where": {"defense": "guard", "attack": "weak"}}
    constraint = {"metric": "clean", "where": {"defense": "guard"}, "max_drop": 0.9}
    space = {"guard.x": {"choice": [6]}}
    found = client.search(
        bowl_search(objective=objective, constraints=constraint, space=space, trials=1, halving=False)
    )
    page.goto(f"{serve(client)}/campaigns/{found.id}")
    expect(page.locator(".scope")).to_have_text("defense guard · attack weak alone")
    expect(page.locator("#sentence")).to_contain_text("score under weak is 1.8")
    expect(page.locator("#sentence")).to_contain_text("the winner's worst case is 0.5")
    expect(page.locator("#sentence")).not_to_contain_text("better")
    expect(page.locator("#winner tbody td")).to_have_text(["guard.x", "6", "0"])
    expect(page.locator("#trials th").nth(3)).to_contain_text("Drop in clean")
    expect(page.locator("#trials td").nth(3)).to_have_text("0.600")


def test_colour_shows_what_the_attack_took(past, serve, page):
    results = {("none", "none"): held(20), ("weak", "none"): held(20), ("strong", "none"): held(5)}
    control = store(past, {("hill", "none", ("payload", payload)): held(10) for payload in (0, 0.4)})
    address = serve(past)
    for campaign, taken in ((store(past, results), [0, 0, 0.75]), (control, [0, 0.9])):
        page.goto(f"{address}/campaigns/{campaign}")
        heat = page.locator(".heat td").evaluate_all(
            "cells => cells.map(each => each.style.getPropertyValue('--heat'))"
        )
        assert list(map(float, heat)) == taken


def test_a_cell_that_fails_to_load_leaves_no_other_cells_figures(past, serve, page):
    page.goto(f"{serve(past)}/campaigns/{store(past, RND)}")
    expect(page.locator("#panel .figure")).to_have_count(2)
    page.route("**/cells/*", lambda route: route.abort())
    page.get_by_label("Cell").select_option("1")
    expect(page.locator("#panel")).to_have_text("This cell could not be loaded. Reload the page to try again.")


def test_a_campaign_that_nothing_runs_is_not_called_running_and_a_failed_cancel_says_so(past, serve, page):
    campaign = store(past, {("nes", "sat"): None}, state="running")
    address = serve(past, allow_cancel=True)
    for path in ("/campaigns", f"/campaigns/{campaign}", "/"):
        page.goto(address + path)
        expect(page.locator("main .badge").first).to_have_text("no supervisor")
    expect(page.locator(".tiles .card").first).to_have_text("0 running")
    page.route("**/cancel", lambda route: route.fulfill(status=503))
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text(f"{campaign} was not cancelled: the dashboard answered 503")


def test_conditions_are_read_as_meant_or_refused(past, serve, page):
    store(
        past, {("nes", "sat(low=0, high=4)"): held(5), ("pgd", "sat(low=0, high=4)"): held(6), ("nes", "rnd"): held(7)}
    )
    page.goto(serve(past) + "/history")

    def ask(conditions):
        page.get_by_label("settings").fill(conditions)
        with page.expect_navigation():
            page.get_by_text("Show").click()

    for joint in (",", " and ", "; "):
        ask(f"defense=sat(low=0, high=4){joint}attack == 'nes'")
        expect(page.locator("tbody .figure b")).to_have_text(["5.0%"])
    for conditions in ("attack=nes or attack=pgd", "attack=nes defense=rnd", "eps=>0.1", "attack="):
        ask(conditions)
        expect(page.locator(".alert.error:visible")).to_contain_text("is not a condition")


@pytest.fixture
def tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_dates_are_filtered_in_the_zone_in_which_they_are_shown(past, serve, page, tokyo):
    store(past, {("nes", "sat"): held(5)}, when=datetime.datetime(2027, 1, 1, 20))
    page.goto(serve(past) + "/history?since=2027-01-02&until=2027-01-02")
    expect(page.locator("time")).to_have_text(["2027-01-02 05:00 JST"])


def test_a_report_sets_two_campaigns_side_by_side(past, page, tmp_path):
    a, b = store(past, RND, "monday"), store(past, RND | {("worst-case", "rnd"): held(20)}, "friday")
    cli(past, "report", a, b, "-o", tmp_path / "both.html")
    page.goto((tmp_path / "both.html").as_uri())
    expect(page.locator("#sentence")).to_contain_text("clearly worse in 1 of 5")
    expect(page.locator(".sides h2")).to_contain_text(["A: monday", "B: friday"])
    expect(page.locator(".sides .headline b")).to_have_text(["56.0%", "10.0%", "20.0%", "10.0%"])
    expect(page.locator("a")).to_have_count(0)


def test_a_gain_that_rests_on_an_attack_in_doubt_is_not_called_better(past, serve, page):
    """Without the defense, `square` breaks 30 samples that the adaptive attack misses there too."""
    bare = {("worst-case", "none"): held(20), ("square", "none"): held(20), ("nes-adaptive", "none"): held(50)}
    defended = {"idle": held(50), "real": held(80)}
    attacks = {"worst-case": None, "square": held(95), "nes-adaptive": None}
    results = {(attack, name): own or worst for name, worst in defended.items() for attack, own in attacks.items()}
    campaign = store(past, bare | results)
    page.goto(f"{serve(past)}/campaigns/{campaign}")
    _, idle, real = page.locator(".verdict").all()
    assert [facts(card)["Against none"].partition(" +")[0] for card in (idle, real)] == ["in doubt", "better"]
    expect(idle).to_contain_text(re.compile(r"gain of \+30.0 pt .* rests on square, which is in doubt"))
    for defense, verdict in (("idle", "in doubt"), ("real", "better")):
        rows = past.compare(campaign, campaign, ["defense=none"], [f"defense={defense}"]).to_pylist()
        assert next(row["verdict"] for row in rows if row["metric"] == "robust_accuracy") == verdict


def test_a_control_is_named_and_is_neither_a_verdict_nor_ranked(past, serve, page):
    results = {("hill", "none", ("payload", payload)): held(count) for payload, count in ((0, 5), (0.4, 70))}
    campaign, address = store(past, results), serve(past)
    page.goto(f"{address}/campaigns/{campaign}")
    expect(page.locator(".verdict tr").first).to_contain_text("a control")
    expect(page.locator(".sentence")).to_contain_text("is 70.0%")
    for path in ("/leaderboard", "/history?best=on"):
        page.goto(address + path)
        expect(page.locator("tbody .figure b")).to_have_text(["70.0%"])


def test_the_best_defense_is_sought_under_one_threat_at_a_time(past, serve, page):
    store(past, {("pgd-adaptive", "sat"): held(60), ("pgd-adaptive", "rnd"): held(90)}, eps=1 / 255)
    store(past, {("pgd-adaptive", "sat"): held(70), ("pgd-adaptive", "rnd"): held(10)})
    page.goto(serve(past) + "/history?best=on")
    expect(page.locator("tbody .figure b")).to_have_text(["70.0%", "10.0%", "90.0%", "60.0%"])


def test_tables_of_the_leaderboard_say_how_their_threats_differ(past, serve, page):
    for threat in ({"access": "label"}, {"levels": 256}, {"levels": 16}):
        store(past, {("rays", "none"): held(50)}, limits=threat)
    page.goto(serve(past) + "/leaderboard")
    expect(page.locator(".board h2")).to_contain_text(["threat.levels 16", "threat.levels 256", "8/255 · access label"])


def test_a_sweep_draws_the_worst_case_and_marks_the_lines_in_doubt(past, serve, page):
    kept = {key: scores for key, scores in RND.items() if key[1] == "rnd"}
    campaign = store(past, {(*key, ("eps", eps)): scores for eps in (0.1, 0.2) for key, scores in kept.items()})
    page.goto(f"{serve(past)}/campaigns/{campaign}")
    sweep, curves = (json.loads(each.get_attribute("data-figure"))["data"] for each in page.locator(".chart").all()[:2])
    assert (sweep[0]["y"], sweep[0]["line"]["dash"]) == ([0.56, 0.56], "solid")
    for lines in (sweep, curves):
        names = [line["name"].rpartition(" · ")[2] for line in lines]
        assert names == ["worst-case", "square, in doubt", "square-adaptive", "pgd, in doubt"]

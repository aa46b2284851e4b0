import numpy as np
import pytest
from engine_kit import bowl_search
from history_kit import HOSTILE, cli, held, store
from playwright.sync_api import expect

from quintain.core.pictures import Chart, Gallery, Matrix, Passage, Passages, Series, Strip, Tile
from quintain.db import schema
from quintain.db.leases import Lease
from quintain.jobs import Client

expect.set_options(timeout=30_000)

TABS = ("/", "/campaigns", "/history", "/leaderboard", "/compare", "/searches")
RESULTS = {
    ("nes", "none"): held(4),
    ("worst-case", "sat"): held(10),
    ("nes", "sat"): held(80),
    ("nes-adaptive", "sat"): held(12),
    ("nes", "rnd"): held(70),
    ("pgd", "rnd"): "attack: Traceback (most recent call last):\n  somewhere\nValueError: no gradient",
}
PICTURES = (
    Gallery(title=HOSTILE, strips=[Strip(label=HOSTILE, tiles=[Tile.of(np.ones((1, 5, 5)), HOSTILE, "bad")])]),
    Chart(kind="bars", title=HOSTILE, x_label=HOSTILE, series=[Series(name=HOSTILE, x=[1], y=[2])] * 2),
    Matrix(title=HOSTILE, values=[[0, 1], [1, 0]]),
    Passages(title=HOSTILE, passages=[Passage(label=HOSTILE, text="𠮷<i>好</i>", edits=[(4, 5, "<u>")])]),
)


@pytest.fixture
def past(tmp_path):
    return Client(home=tmp_path)


def drawn(page):
    """The traces of each chart, once Plotly has drawn them all."""
    expect(page.locator(".chart:visible:not(:has(svg))")).to_have_count(0)
    return page.locator(".chart:visible").evaluate_all("charts => charts.map(chart => chart.data)")


def test_empty_pages_say_what_to_do(past, serve, page):
    address = serve(past)
    for path in (*TABS, "/campaigns/unknown", "/nowhere"):
        assert page.goto(address + path).status == (200 if path in TABS else 404)
        expect(page.locator(".empty")).to_be_visible()


def test_a_campaign_leads_with_the_verdict_and_one_click_finds_the_strongest_attack_ever(db_url, tmp_path, serve, page):
    past = Client(home=tmp_path, db_url=db_url)
    store(past, {("rays", "sat(high=4)"): held(1)}, "long ago")
    campaign = store(past, RESULTS)
    with past.database.write() as connection:
        connection.execute(schema.campaigns.update().values(mlflow_run="abc"))
    address = serve(past)
    for path in TABS:
        assert page.goto(address + path).status == 200
    page.goto(f"{address}/campaigns/{campaign}")
    expect(page.locator("h2").first).to_contain_text("Verdict")
    expect(page.locator(".alert.error:visible").first).to_contain_text("1 cell failed. attack: ValueError: no gradient")
    expect(page.locator(".verdict .headline b")).to_have_text(["4.0%", "10.0%", "70.0%"])
    _, sat, rnd = page.locator(".verdict").all()
    expect(sat).to_contain_text("[5.5, 17.4]")
    expect(sat).to_contain_text("nes-adaptive, 12.0%")
    expect(sat.locator(".alert")).to_have_count(0)
    expect(rnd).not_to_contain_text("strongest of 2")
    expect(rnd.locator(".alert")).to_contain_text(["1 of the 2 attacks did not finish", "No adaptive attack"])
    expect(page.get_by_role("link", name="MLflow")).to_have_attribute("href", "http://127.0.0.1:5000/#/runs/abc")
    assert [trace["y"][-1] for trace in drawn(page)[1]] == pytest.approx([0.9, 0.2, 0.88])

    page.locator(".heat").get_by_text("80.0%").click()
    expect(page.locator("#panel h3")).to_contain_text("cnn · nes · sat")
    sat.get_by_text("Strongest attacks ever").click()
    expect(page.locator("tbody td:nth-child(3)")).to_have_text(["rays", "nes-adaptive", "nes"])


def test_a_sweep_is_plotted_and_one_click_compares_with_the_run_before(past, serve, page):
    for counts in ((90, 60), (90, 40)):
        store(past, {("nes-adaptive", "sat", ("eps", eps)): held(n) for eps, n in zip((0.1, 0.2), counts, strict=True)})
    page.goto(serve(past) + "/campaigns/study")
    [line] = drawn(page)[0]
    assert (line["x"], line["y"]) == ([0.1, 0.2], [0.9, 0.4])
    for conditions, success in (("eps 0.1", 0.1), ("eps 0.2", 0.6)):
        page.get_by_label("Conditions").select_option(conditions)
        assert [trace["y"][-1] for trace in drawn(page)[1]] == pytest.approx([success])
    page.get_by_text("Compare with the run before").click()
    expect(page.locator("#sentence")).to_contain_text("clearly worse in 1 of 2")
    expect(page.locator("details[open] .figure b")).to_have_text(["+0.0 pt", "-20.0 pt"])

    page.get_by_role("link", name="Campaigns").click()
    page.get_by_label("Compare as A").first.check()
    page.get_by_label("Compare as B").last.check()
    page.get_by_text("Compare B with A").click()
    expect(page.locator("#sentence")).to_contain_text("clearly better")


def test_the_queue_follows_a_campaign_and_cancels_only_if_allowed(past, serve, page):
    campaign = store(past, {("nes", "sat"): held(5), ("pgd", "sat"): None}, state="running")
    page.goto(serve(past))
    expect(page.locator("#active")).to_contain_text("no supervisor")
    expect(page.get_by_role("button")).to_have_count(0)
    node = {"node": "n1", "slots": 4, "busy": 3, "gpus": 1, "hosts": 1}
    report = {"nodes": [node], "running": 3, "waiting_for": {"CPU": 12.0, "GPU": 0.5}}
    with Lease.take(past.database, "cluster", "test").write(report) as connection:
        connection.execute(schema.leases.update().values(expires=past.database.clock + 600))
        connection.execute(schema.campaigns.update().values(progress=0.75))
        connection.execute(schema.steps.update().values(state="done", attempts=1))
    expect(page.locator("#active")).to_contain_text("75%")
    expect(page.locator("#hosts")).to_contain_text("3 / 4")
    expect(page.locator("#waiting")).to_contain_text("grant 12 CPU and 0.5 GPU.")
    assert 0 < int(page.locator(".tiles b").last.inner_text()) <= 60, "two steps, in two seconds or more"

    page.goto(f"{serve(past, allow_cancel=True)}/campaigns/{campaign}")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("h1 .badge")).to_have_text("cancelled")


def test_a_search_shows_its_pareto_front(client, serve, page):
    objectives = [{"metric": name, "mode": "max", "where": {"defense": "guard"}} for name in ("score", "clean")]
    space = {"guard.x": {"choice": [1, 3, 5, 200]}}
    client.search(bowl_search(name="front", objective=objectives, algorithm="grid", trials=None, space=space))
    page.goto(serve(client) + "/searches")
    page.get_by_role("link", name="front").click()
    expect(page.locator("#trials .badge")).to_have_count(4)
    points = {trace.get("name"): trace["x"] for trace in drawn(page)[0]}
    assert points == {
        name: pytest.approx(x)
        for name, x in {None: [0.7, 0.9], "complete": [0.5], "Pareto front": [0.9], "winner": [0.7]}.items()
    }
    expect(page.locator("#trials")).to_contain_text("x is too large")


def assert_all_is_text(page):
    drawn(page)
    assert page.evaluate("window.owned") is None
    expect(page.locator("img[src=x], svg a")).to_have_count(0)
    assert HOSTILE in page.locator("main").inner_text()


def assert_pictures(page):
    assert_all_is_text(page)
    assert page.locator("#panel img").evaluate("image => image.naturalWidth") == 5
    expect(page.locator("#panel .legendtext")).to_have_text([HOSTILE] * 2)
    expect(page.locator("#panel blockquote :is(p, del, ins)")).to_have_text(["𠮷<i>好<u></i>", "好", "<u>"])


def test_users_text_stays_text_on_every_page_and_in_the_report(past, serve, page, tmp_path):
    results = {(HOSTILE, HOSTILE, (HOSTILE, 1)): held(5), ("b", HOSTILE, (HOSTILE, 2)): held(9), ("c", "d"): HOSTILE}
    a, b = (store(past, results, HOSTILE, victim=HOSTILE, tags=[HOSTILE], pictures=PICTURES) for _ in "ab")
    address = serve(past)
    for path in ("/", "/campaigns", "/history", "/leaderboard", f"/compare?a={a}&b={b}"):
        page.goto(address + path)
        assert_all_is_text(page)
    page.goto(f"{address}/history")
    page.get_by_label("settings").fill(HOSTILE.replace(";", ""))
    page.get_by_text("Show").click()
    expect(page.locator(".alert.error:visible")).to_contain_text(HOSTILE.replace(";", ""))
    page.goto(f"{address}/campaigns/{a}")
    assert_pictures(page)

    cli(past, "report", a, "-o", tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_label("Cell").select_option("1")
    expect(page.locator("#panel h3")).to_contain_text("· b ·")
    assert_pictures(page)
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]
    expect(page.locator("a:not([href^='#'])")).to_have_count(0)

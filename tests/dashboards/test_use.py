"""Signing in, following the queue and a link, and small screens."""

import contextlib
import os
import signal
import socket
import subprocess
import urllib.request

import numpy as np
import pytest
from engine_kit import QUINTAIN, until
from history_kit import held, store
from playwright.sync_api import expect

from quintain.core.pictures import Gallery, Passage, Passages, Strip, Tile
from quintain.db import schema
from quintain.db.mirror import Mirror
from quintain.jobs import Client

expect.set_options(timeout=30_000)


def test_two_dashboards_of_one_host_each_keep_their_visitor(tmp_path, serve, page):
    first, second = (serve(Client(home=tmp_path), token=token) for token in ("a+b c&d", "x+y"))
    assert page.goto(first + "/history").status == 401
    page.get_by_label("Token").fill("a+b c&d")
    page.get_by_role("button").click()
    expect(page.locator("h1")).to_have_text("History")
    assert [page.goto(address).status for address in (second + "/?token=x+y", first, second)] == [200] * 3


def test_the_queues_refresh_keeps_focus_and_selection(tmp_path, serve, page):
    past = Client(home=tmp_path)
    campaign = store(past, {("nes", "sat"): None}, state="running")
    page.goto(serve(past, allow_cancel=True))
    page.get_by_role("button").focus()
    page.locator("#active code").evaluate("code => getSelection().selectAllChildren(code)")
    with past.database.write() as connection:
        connection.execute(schema.campaigns.update().values(progress=0.75))
    expect(page.locator("#active")).to_contain_text("75%")
    assert page.evaluate("[document.activeElement.textContent, String(getSelection())]") == ["Cancel", campaign]


def test_campaigns_on_different_pages_of_the_list_can_be_compared(tmp_path, serve, page):
    past = Client(home=tmp_path)
    store(past, {("nes", "none"): held(60)}, "old")
    store(past, {("nes", "none"): held(20)}, "new")
    address = serve(past)
    for name, side in (("old", "A"), ("new", "B")):
        page.goto(f"{address}/campaigns?q={name}")
        page.get_by_label(f"Compare as {side}").check()
    page.get_by_text("Compare B with A").click()
    expect(page.locator("#sentence")).to_contain_text("clearly worse")


def test_a_worst_case_has_pictures_and_every_page_fits_a_phone(tmp_path, serve, page):
    image = np.full((1, 4, 4), 0.5)
    pictures = (
        Gallery(title="", strips=[Strip(label="", tiles=[Tile.of_difference(image + 0.02, image)])]),
        Passages(title="", passages=[Passage(label="", text="ab", edits=[(0, 1, "\N{CYRILLIC SMALL LETTER A}")])]),
    )
    past = Client(home=tmp_path)
    results = {("worst-case", "sat"): held(5), ("nes", "sat"): held(9), ("pgd", "sat"): held(7), ("nes", "none"): "no"}
    campaign, address = store(past, results, "naïve run", pictures=pictures), serve(past)
    page.set_viewport_size({"width": 390, "height": 800})
    for path in ("/", "/campaigns", "/history", "/leaderboard", f"/compare?a={campaign}&b={campaign}"):
        page.goto(address + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path
        edges = page.locator(".figure, .badge, .caution, input").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().right)"
        )
        assert max(edges) <= 390, f"a figure, a doubt or a button of {path} has to be scrolled to"
    page.goto(f"{address}/campaigns/{campaign}#cell-0")
    expect(page.locator("#next")).to_contain_text(f"quintain resume {campaign}")
    for text in (
        "worst-case",
        "its strongest attack, pgd",
        "amplified 25×",
        "U+0061 → \N{CYRILLIC SMALL LETTER A} U+0430",
    ):
        expect(page.locator("#panel")).to_contain_text(text)
    page.locator("#panel img").click()
    assert page.locator("#panel img").bounding_box()["width"] > 250
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    with page.expect_download() as download:
        page.get_by_text("Download report").click()
    assert download.value.suggested_filename == "naïve run.html"


def test_a_cells_link_opens_its_run_in_mlflow(tmp_path, serve, browser):
    pytest.importorskip("graphene")
    past = Client(home=tmp_path)
    campaign = store(past, {("nes", "sat"): held(5)})
    assert Mirror(past.database, past.settings.mlflow_uri, tmp_path).drain() is None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def answers():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health") as response:
            return response.status == 200

    command, environment = [QUINTAIN, "mlflow", "ui", f"--port={port}"], past.settings.environment()
    with subprocess.Popen(command, env=environment, start_new_session=True) as server, browser.new_page() as page:
        try:
            until(answers, seconds=300)
            page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
            page.goto(f"{serve(past, mlflow=f'http://127.0.0.1:{port}')}/campaigns/{campaign}")
            page.get_by_text("This cell in MLflow").click(timeout=120_000)
            for text in ("cnn / nes / sat", "In doubt: No adaptive attack"):
                expect(page.locator("body")).to_contain_text(text, timeout=120_000)
        finally:
            os.killpg(server.pid, signal.SIGTERM)

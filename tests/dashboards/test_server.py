import datetime
import http.client
import re
import subprocess

import pytest
from engine_kit import QUINTAIN
from history_kit import cli, store

from quintain.core.errors import QuintainError
from quintain.dashboards import queue
from quintain.dashboards.pages import Dashboard, mlflow_ui
from quintain.dashboards.queue import StepRate
from quintain.jobs import Client


def ask(address, path="/", method="GET", **headers):
    connection = http.client.HTTPConnection(address.removeprefix("http://"))
    connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
    with connection.getresponse() as response:
        response.read()
    connection.close()
    return response


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_wants_a_token_elsewhere(tmp_path):
    client = Client(home=tmp_path)
    with pytest.raises(QuintainError, match="needs a token"):
        cli(client, "dashboard", "--host", "0.0.0.0")
    command = [QUINTAIN, "dashboard", "--port", "0"]
    with subprocess.Popen(command, env=client.settings.environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:(\d+)", server.stderr.readline())
            assert ask(address[0]).status == ask(address[0], "/plotly.js").status == 200
            assert ask(address[0], Host="rebound.example").status == 403
            with pytest.raises(QuintainError, match="Cannot listen"):
                cli(client, "dashboard", "--port", address[1])
        finally:
            server.terminate()


def test_a_token_guards_every_address(tmp_path, serve):
    address = serve(Client(home=tmp_path), token="sésame")
    for path in ("/", "/live", "/history", "/static/dashboard.js", "/campaigns/x/report", "/?token=wrong", "/?token="):
        assert ask(address, path).status == ask(address, path, Cookie="quintain=wrong").status == 401
    welcome = ask(address, "/history?token=s%C3%A9same&tag=a")
    assert (welcome.status, welcome.headers["Location"]) == (303, "/history?tag=a")
    assert ask(address, Cookie=welcome.headers["Set-Cookie"].partition(";")[0]).status == 200
    assert ask(address, Authorization="Bearer sésame").status == 200


def test_it_is_read_only_unless_allowed_and_then_only_for_its_own_pages(tmp_path, serve):
    client = Client(home=tmp_path)
    campaign = store(client, {("nes", "sat"): None}, state="running")
    path = f"/campaigns/{campaign}/cancel"
    assert ask(serve(client), path, "POST", X_Quintain="1").status == 403
    assert ask(serve(client, allow_cancel=True), path, "POST").status == 403
    assert client.status(campaign)["state"] == "running"


def test_the_queue_lists_what_ended_last_however_long_ago_it_began(tmp_path):
    client = Client(home=tmp_path)
    for number in range(11):
        store(client, {("nes", "sat"): [1.0]}, f"quick{number}")
    store(client, {("nes", "sat"): [1.0]}, "slow", when=datetime.datetime(2020, 1, 1))
    dashboard = Dashboard(client.database, client.artifacts)
    page = dashboard.render("queue_live", **queue.page(dashboard, StepRate()))
    assert re.findall(r">(slow|quick\d+)<", page) == ["slow", *(f"quick{number}" for number in range(10, 1, -1))]


def test_links_to_mlflow_hold_no_password():
    assert mlflow_ui("https://me:hunter2@mlflow.example/base/?token=x") == "https://mlflow.example/base"
    assert mlflow_ui("postgresql://me:hunter2@db/mlflow") == "http://127.0.0.1:5000"


def test_the_pace_is_that_of_the_last_two_minutes():
    rate = StepRate()
    assert rate.measure({"a": 50}, 0) == {}
    assert rate.measure({"a": 80, "b": 5}, 30) == {"a": 60}
    assert rate.measure({"a": 80, "b": 25}, 150) == {"a": 0, "b": 10}

"""A model behind a URL gives the rows of the same model in torch, and its server's count is the one reported."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from history_kit import cli
from manual_jobs import jobs_on
from model_server import NAMES, ModelServer
from served_model import WEIGHT, in_torch

from quintain.core.errors import QuintainError
from quintain.jobs import Client
from quintain.tasks.images.victims.opaque import connection

THREAT = {"eps": 0.04, "budget": 40}
SECRET = "s3cr3t/+Zq81"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE", 0.01)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as servers:

        def start(**options):
            servers.callback((server := ModelServer(**options)).stop)
            return server

        yield start


@pytest.fixture
def small(campaign, toy):
    def make(victim=None, **keys):
        data = {"test": str(toy / "test.parquet"), "limit": 12, "classes": NAMES}
        return campaign(**{"data": data, "threat": THREAT, "victims": [victim or in_torch()], **keys})

    return make


def outcomes(client, handle):
    assert handle.status()["state"] == "done", handle.logs()["message"].to_pylist()
    return [(row["outcome"], row["queries"]) for row in handle.results(samples=True).to_pylist()]


def sent(client, handle):
    return sum(client.requests(handle.id).values())


def top(count):
    return lambda scores: [{"label": NAMES[i], "score": scores[i]} for i in np.argsort(-scores)[:count]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "keys", "threat"),
    [
        ({}, {}, {}),
        ({"binary": True, "most": 5}, {"path": "/v2/models/toy/infer"}, {}),
        ({"shape": (-1, 8, 8, 3), "declared": False}, {}, {}),
        ({"shape": (-1, 8, 8, 3)}, {"path": "/invocations"}, {}),
        ({}, {"path": "/classify"}, {"levels": 256}),
        ({"reply": top(2)}, {"path": "/form", "field": "photo"}, {"levels": 256, "access": "top-k", "top_k": 2}),
        ({"reply": top(1)}, {"path": "/invocations"}, {"access": "top-k", "top_k": 1}),
    ],
    ids=["json", "binary", "undeclared", "mlflow", "upload", "form-top-2", "top-1"],
)
def test_each_protocol_gives_the_rows_of_the_torch_model(client, small, serve, options, keys, threat):
    expected = outcomes(client, client.run(small(threat=THREAT | threat)))
    assert {"success", "failure"} <= {outcome for outcome, _ in expected}
    server = serve(**options)
    handle = client.run(small(server.victim(**keys)))
    assert outcomes(client, handle) == expected
    assert sent(client, handle) == len(server.arrivals)


@pytest.mark.parametrize(
    "reply", [None, top(1), lambda scores: {"class": NAMES[scores.argmax()]}], ids=["all", "top", "label"]
)
def test_a_campaign_without_attacks_uses_what_the_server_gives(client, small, serve, reply):
    server = serve(reply=reply)
    document = small(server.victim("/invocations"), threat={"eps": 0.1, "budget": 100})
    del document["attacks"]
    assert "success" in dict(outcomes(client, client.run(document)))


@pytest.mark.slow
@pytest.mark.parametrize("random", [False, True])
def test_the_plan_bounds_the_requests_with_its_checks(client, small, serve, random):
    server = serve()
    document = small(server.victim("/classify", random=random), threat={"eps": 0.04, "budget": 2, "draws": 3})
    document |= {"attacks": ["none", "square", "rays"], "defenses": ["none", "sat"]}
    [planned] = client.plan(document)["requests"]
    assert planned["sent"] == len(server.arrivals)
    server.arrivals.clear()
    handle = client.run(document)
    outcomes(client, handle)
    assert planned["most"] / 3 < len(server.arrivals) == sent(client, handle) <= planned["most"]


def test_the_count_holds_through_429s_timeouts_and_a_restart(client, small, serve):
    expected, server = outcomes(client, client.run(small())), serve()

    def restart():
        server.stop()
        time.sleep(0.2)
        server.start()

    def fault(number, request):
        if number == 30:
            (thread := threading.Thread(target=restart)).start()
            thread.join()
        elif number == 40:
            time.sleep(1.3)
        return {
            3: (429, {}, b""),
            20: (429, {"Retry-After": 1}, b"slow down"),
            25: (503, {}, b""),
            35: (200, {}, b"<html>Gateway</html>"),
            43: (400, {}, {"error": "Model toy is not ready yet."}),
            45: (500, {}, b""),
        }.get(number)

    server.fault = fault
    handle = client.run(small(server.victim(timeout=1)))
    assert outcomes(client, handle) == expected
    assert sent(client, handle) == len(server.arrivals) > 45
    assert server.arrivals[20] - server.arrivals[19] >= 1
    assert f"Sent {len(server.arrivals)} requests" in cli(client, "status", handle.id).output


@pytest.mark.slow
def test_the_count_survives_a_killed_run(small, serve, tmp_path):
    server, client = serve(), Client(home=tmp_path, executor="inline")
    (tmp_path / "a.yaml").write_text(json.dumps(small(server.victim(), name="killed")))
    code = "from quintain.jobs.cli import main; main()"
    run = subprocess.Popen([sys.executable, "-c", code, "run", tmp_path / "a.yaml"], env=client.settings.environment())
    server.fault = lambda number, request: run.kill() if number == 40 else None
    assert run.wait() == -9
    handle = client.resume("killed")
    assert outcomes(client, handle) == outcomes(client, client.run(small()))
    assert sent(client, handle) == len(server.arrivals)


def test_an_outage_is_no_robustness_and_resume_continues(client, small, serve):
    server = serve()
    server.fault = lambda number, request: (503, {}, b"down") if number > 35 else None
    handle = client.run(small(server.victim(retries=2), attacks=["square", "rays"]))
    assert handle.status()["state"] == "failed" and not len(handle.results())
    assert "answered 503: down" in client.cells(handle.id)[1]["error"]

    server.fault, server.weight = lambda number, request: None, WEIGHT[::-1]
    assert "no longer answers as it did" in client.cells(handle.resume().id)[1]["error"]
    server.weight = WEIGHT
    assert outcomes(client, handle.resume()) == outcomes(client, client.run(small(attacks=["square", "rays"])))
    assert sent(client, handle) == len(server.arrivals)


def test_the_cap_holds_across_steps_and_resumes(client, small, serve):
    server = serve()
    handle = client.run(small(server.victim("/classify", max_requests=150), shard=3))
    assert "150 requests of `max_requests`" in client.cells(handle.resume().id)[0]["error"]
    assert len(server.arrivals) == sent(client, handle) == 150


def test_the_rate_holds_on_several_workers(cluster, small, serve):
    server = serve()
    document = small(server.victim("/classify", rate=60), threat={"eps": 0.04, "budget": 4}, shard=2)
    handle = cluster.run(document | {"attacks": ["square", "rays"]})
    outcomes(cluster, handle)
    arrivals = np.array(server.arrivals)
    assert len(arrivals) == sent(cluster, handle) > 120
    assert (np.searchsorted(arrivals, arrivals + 1) - np.arange(len(arrivals))).max() <= 61


def test_a_server_that_refuses_other_ranges_passes_the_check_of_scaling(client, small, serve):
    server = serve()
    server.weight, logits = WEIGHT[::-1], server.logits
    server.logits = lambda x: logits(x if 0 <= x.min() <= x.max() <= 1 else x[0])
    outcomes(client, client.run(small(server.victim())))


def test_a_redeployed_model_is_asked_again(client, small, serve):
    server = serve()
    first = outcomes(client, client.run(small(server.victim())))
    server.weight = WEIGHT[::-1]
    assert outcomes(client, client.run(small(server.victim()))) != first


def test_a_random_server_is_judged_by_majority_and_a_jittery_one_is_not(client, small, serve):
    rng = np.random.default_rng(0)
    for noise, random in ((1e-6, False), (0.05, True)):
        server = serve(reply=lambda scores, noise=noise: (np.log(scores) + rng.normal(0, noise, 4)).tolist())
        handle = client.run(small(server.victim("/invocations"), threat={"eps": 0.04, "budget": 5, "draws": 3}))
        assert ("control_rate" in handle.results()["metric"].to_pylist()) == random


@pytest.mark.slow
def test_a_secret_is_sent_and_never_kept(small, serve, tmp_path, monkeypatch):
    server, client = serve(), Client(home=tmp_path, executor="inline")
    document = small(server.victim("/classify?key=${TOY_KEY}", headers={"Authorization": "Bearer ${TOY_KEY}"}))
    with pytest.raises(QuintainError, match="TOY_KEY"):
        client.run(document)
    monkeypatch.setenv("TOY_KEY", SECRET)

    def fault(number, request):
        given = request.headers["Authorization"]
        return (401, {}, {"bad": [given, request.path]}) if number > 60 or given != f"Bearer {SECRET}" else None

    server.fault = fault
    handle = client.run(document)
    assert '401: {"bad": ["Bearer ${TOY_KEY}", "/classify?key=${TOY_KEY}"]}' in client.cells(handle.id)[0]["error"]
    client.report(handle.id, tmp_path / "report.html")
    assert [file for file in tmp_path.rglob("*") if file.is_file() and b"Zq81" in file.read_bytes()] == []


@pytest.mark.parametrize("keys", [{"headers": {"X-Api-Key": SECRET}}, {"path": f"/a?token={SECRET}"}])
def test_a_secret_in_the_file_is_refused(client, small, serve, keys):
    with pytest.raises(QuintainError, match="holds a secret") as caught:
        client.run(small(serve().victim(**keys)))
    assert "Zq81" not in str(caught.value)


def test_a_redirect_is_followed_only_on_the_same_server(client, small, serve):
    server, other = serve(), serve()
    for target, allowed in (("/classify", True), (other.victim("/classify")["url"], False)):
        server.fault = lambda _, request, target=target: (
            (307, {"Location": target}, b"") if request.path == "/old" else None
        )
        with contextlib.nullcontext() if allowed else pytest.raises(QuintainError, match=f"redirects to {target}"):
            client.plan(small(server.victim("/old")))
    assert not other.arrivals


def test_the_jobs_of_the_manual(client, serve, toy, monkeypatch):
    monkeypatch.setenv("API_TOKEN", SECRET)
    server = serve(reply=lambda scores: {"result": [{"n": int(i), "p": scores[i]} for i in np.argsort(-scores)[:2]]})
    for job, path in zip(jobs_on("http", toy), ("/v2/models/toy", "/form"), strict=True):
        handle = client.run(job, {"victims.http.url": server.victim(path)["url"], "victims.http.rate": 2000})
        assert len(outcomes(client, handle)) == 8


def test_mistakes_name_their_cause(client, small, serve):
    def refused(victim, message, **keys):
        with pytest.raises(QuintainError, match=message):
            client.plan(small(victim, **keys))

    server = serve(reply=lambda scores: "cow")
    refused(server.victim("/form"), r"(?s)takes no image. See `field`.*answered 400")
    refused(server.victim("/classify"), "'cow', which is none of the classes")
    refused(server.victim(), "gives no gradients", attacks=["pgd"])
    refused({"name": "http", "url": "localhost:80/a"}, "should start with http")
    server.stop()
    refused(server.victim(), "did not answer")
    server.start()

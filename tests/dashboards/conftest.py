import contextlib
import os
import shutil
import socket
import threading

import pytest
import uvicorn
from engine_kit import until
from playwright.sync_api import sync_playwright

from quintain.dashboards.pages import Dashboard
from quintain.dashboards.server import application

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    """Closed with its module, since Playwright keeps an event loop running in this thread."""
    chromium = shutil.which("chromium")
    if not chromium:
        assert not os.environ.get("CI"), "CI must test in a browser"
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture
def page(browser):
    """A tab in which a script's error, a breach of the content policy or a request to another host fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_navigation_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        local = ("http://127.0.0.1:", "file:", "data:")
        page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        yield page
    assert not faults


@pytest.fixture
def serve():
    """Serves a client's workspace on loopback, and returns the address."""
    with contextlib.ExitStack() as stack:

        def start(client, token=None, mlflow="http://127.0.0.1:5000", **options):
            dashboard = Dashboard(client.database, client.artifacts, mlflow, **options)
            server = uvicorn.Server(uvicorn.Config(application(dashboard, token), log_level="error"))
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            until(lambda: server.started)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield start

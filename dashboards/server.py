"""The dashboard's addresses, and the server behind them."""

import gc
import socket
from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import quote

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from quintain.core.errors import QuintainError, redact
from quintain.dashboards import campaign, guard, queue
from quintain.dashboards.pages import STATIC, Dashboard, Page, plotly_script
from quintain.dashboards.report import report
from quintain.dashboards.verdicts import Cards
from quintain.db.campaigns import cancel, rows, supervised
from quintain.db.history import comparison, lookup, records
from quintain.db.history.leaderboard import leaderboard
from quintain.db.outages import Unavailable
from quintain.db.schema import SEARCH, campaigns, metrics

Number = Annotated[int, Query(ge=1)]

_FILTERS = ("family", "name", "victim", "attack", "defense", "tag", "since", "until", "metric", "data", "threat")
_LISTED = campaigns.c.search_id.is_(None)


def serve(dashboard: Dashboard, host: str, port: int, token: str | None, announce: Callable[[str], None]) -> None:
    if not token and not guard.is_loopback(host):
        raise QuintainError(f"Others could reach {host}, so it needs a token. Set QUINTAIN_DASHBOARD_TOKEN.")
    six = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if six else socket.AF_INET)
    except OSError as error:
        raise QuintainError(f"Cannot listen on {host}:{port}: {error.strerror}. See --port and --host.") from None
    address = f"http://{f'[{host}]' if six else host}:{listener.getsockname()[1]}/"
    announce(f"The dashboard is at {address}{'?token=…' if token else ''} (Ctrl-C ends it)")
    gc.set_threshold(100_000)  # A page makes many small objects and few cycles.
    # No access log, which would hold the token.
    uvicorn.Server(uvicorn.Config(application(dashboard, token), log_level="warning", access_log=False)).run([listener])


def application(dashboard: Dashboard, token: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, default_response_class=HTMLResponse)
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.middleware("http")
    async def check_access(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        response = guard.refusal(request, token) or await proceed(request)
        response.headers.update(guard.HEADERS)
        response.headers.setdefault("Cache-Control", "no-cache")
        return response

    def error_page(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, QuintainError):
            status, message = 503 if isinstance(error, Unavailable) else 404, redact(str(error))
        else:
            status, message = 400, "A number in this address is not valid."
        return HTMLResponse(dashboard.render("error", status=status, message=message), status)

    for kind in (QuintainError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, error_page)

    @app.get("/plotly.js")
    def plotly() -> Response:
        return FileResponse(plotly_script(), headers={"Cache-Control": "private, max-age=86400"})

    _add_queue(app, dashboard)
    _add_campaign(app, dashboard)
    _add_history(app, dashboard)
    return app


def _add_queue(app: FastAPI, dashboard: Dashboard) -> None:
    rate = queue.StepRate()

    @app.get("/")
    def home() -> str:
        return dashboard.render("queue", **queue.page(dashboard, rate))

    @app.get("/live")
    def live() -> str:
        return dashboard.render("queue_live", **queue.page(dashboard, rate))

    @app.post("/campaigns/{name}/cancel")
    def stop(name: str) -> str:
        if not dashboard.allow_cancel:
            raise HTTPException(403, "This dashboard is read-only. Start it with --allow-cancel.")
        cancel(dashboard.database, records.resolve(dashboard.database, name))
        return ""


def _add_campaign(app: FastAPI, dashboard: Dashboard) -> None:
    @app.get("/campaigns/{name}")
    def one(name: str) -> str:
        template, values = campaign.page(dashboard, name)
        panel = (
            next(campaign.panels(dashboard, [values["chosen"]], values["cells"])) if template == "campaign" else None
        )
        return dashboard.render(template, panel=panel, **values)

    @app.get("/campaigns/{name}/progress")
    def progress(name: str, seen: int = 0) -> str:
        return dashboard.render("progress", seen=seen, **campaign.progress(dashboard, name))

    @app.get("/campaigns/{name}/cells/{number}")
    def cell(name: str, number: int) -> str:
        everything = records.records(dashboard.database, campaigns.c.id == name)
        if not (found := [each for each in everything if each.cell == number]):
            raise QuintainError(f"{name} has no cell {number}.")
        return dashboard.render("cell", **next(campaign.panels(dashboard, found, everything)))

    @app.get("/campaigns/{name}/report")
    def download(name: str, against: str | None = None) -> Response:
        [head] = records.heads(dashboard.database, campaigns.c.id == records.resolve(dashboard.database, name))
        disposition = f"attachment; filename*=UTF-8''{quote(head['name'], safe='')}.html"
        return HTMLResponse(report(dashboard, head["id"], against), headers={"Content-Disposition": disposition})


def _add_history(app: FastAPI, dashboard: Dashboard) -> None:
    def form(request: Request, template: str, answer: Callable[[lookup.Filter], Any], **values: Any) -> Response:
        """A page that answers the filters in its address. A mistake in them is shown under the form."""
        given = {key: value.strip() for key, value in request.query_params.items()}
        filters: dict[str, Any] = {key: given[key] for key in _FILTERS if given.get(key)}
        chosen = lookup.Filter(
            **filters, where=given.get("where", ""), strongest="strongest" in given, best="best" in given
        )
        families = sa.select(campaigns.c.family).distinct().order_by(campaigns.c.family)
        values |= {"given": given, "families": [row["family"] for row in rows(dashboard.database, families)]}
        try:
            return HTMLResponse(dashboard.render(template, error=None, found=answer(chosen), **values))
        except Unavailable:
            raise
        except QuintainError as error:
            return HTMLResponse(dashboard.render(template, error=str(error), found=None, **values), 400)

    @app.get("/campaigns")
    def listing(request: Request, page: Number = 1, q: str = "", state: str = "") -> Response:
        def answer(filters: lookup.Filter) -> Page:
            heads = records.heads(
                dashboard.database, *filters.scope(), campaigns.c.state == state if state else sa.true()
            )
            sought = f"*{q.strip()}*"
            named = (h for h in heads if any(lookup.matches(sought, text) for text in (h["name"], h["id"], *h["tags"])))
            return Page(list(filter(filters.admits, named)), page, 50)

        return form(request, "campaigns", answer)

    @app.get("/history")
    def past(request: Request, page: Number = 1) -> Response:
        return form(
            request, "history", lambda asked: Page(lookup.find_cells(dashboard.database, asked, False), page, 100)
        )

    @app.get("/leaderboard")
    def boards(request: Request, page: Number = 1) -> Response:
        def answer(filters: lookup.Filter) -> Page:
            found = records.records(
                dashboard.database, *filters.scope(), metric=metrics.c.metric == campaigns.c.headline
            )
            return Page(
                leaderboard([cell for cell in found if filters.admits(cell.head) and filters.fits(cell)]), page, 10
            )

        return form(request, "leaderboard", answer)

    @app.get("/compare")
    def compare(request: Request, a: str = "", b: str = "", in_a: str = "", in_b: str = "") -> Response:
        sides: list[Cards] = []

        def answer(_: lookup.Filter) -> comparison.Comparison | None:
            if not (a and b):
                return None
            found = comparison.compare(dashboard.database, dashboard.artifacts, a, b, in_a, in_b)
            sides.extend(Cards.of(dashboard, head["id"]) for head in (found.a, found.b) if not in_a + in_b)
            return found

        recent = sa.select(*campaigns.c["id", "name", "submitted_at"]).where(_LISTED, campaigns.c.family != SEARCH)
        choices = rows(dashboard.database, recent.order_by(campaigns.c.submitted_at.desc()).limit(200))
        return form(request, "compare", answer, choices=choices, sides=sides)

    @app.get("/searches")
    def searches(page: Number = 1) -> str:
        columns = campaigns.c["id", "name", "state", "headline", "submitted_at", "findings"]
        query = (
            sa.select(*columns, supervised(dashboard.database))
            .where(campaigns.c.family == SEARCH)
            .order_by(campaigns.c.submitted_at.desc())
        )
        return dashboard.render("searches", given={}, found=Page(rows(dashboard.database, query), page, 50))

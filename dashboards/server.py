"""The dashboard's addresses, and the server behind them."""

import gc
import socket
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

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
from quintain.db.campaigns import cancel, rows
from quintain.db.database import Unavailable
from quintain.db.history import comparison, lookup, records, verdicts
from quintain.db.schema import SEARCH, campaigns, metrics

Number = Annotated[int, Query(ge=1)]

_FILTERS = ("family", "name", "victim", "attack", "defense", "tag", "since", "until", "metric")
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
        panel = next(campaign.panels(dashboard, [values["chosen"]])) if template == "campaign" else None
        return dashboard.render(template, panel=panel, **values)

    @app.get("/campaigns/{name}/progress")
    def progress(name: str, seen: int = 0) -> str:
        return dashboard.render("progress", seen=seen, **campaign.progress(dashboard, name))

    @app.get("/campaigns/{name}/cells/{number}")
    def cell(name: str, number: int) -> str:
        found = [each for each in records.records(dashboard.database, campaigns.c.id == name) if each.cell == number]
        if not found:
            raise QuintainError(f"{name} has no cell {number}.")
        return dashboard.render("cell", **next(campaign.panels(dashboard, found)))

    @app.get("/campaigns/{name}/report")
    def download(name: str) -> Response:
        found = records.resolve(dashboard.database, name)
        return HTMLResponse(
            report(dashboard, found), headers={"Content-Disposition": f'attachment; filename="{found}.html"'}
        )


def _add_history(app: FastAPI, dashboard: Dashboard) -> None:
    def form(request: Request, template: str, answer: Callable[[lookup.Filter], Any], **values: Any) -> Response:
        """A page that answers the filters in its address. A mistake in them is shown under the form."""
        given = {key: value.strip() for key, value in request.query_params.items()}
        filters: dict[str, Any] = {key: given[key] for key in _FILTERS if given.get(key)}
        chosen = lookup.Filter(**filters, where=_conditions(given, "where"), strongest="strongest" in given)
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
    def leaderboard(request: Request, page: Number = 1) -> Response:
        def answer(filters: lookup.Filter) -> Page:
            found = records.records(
                dashboard.database, *filters.scope(), metric=metrics.c.metric == campaigns.c.headline
            )
            return Page(verdicts.leaderboard(cell for cell in found if filters.admits(cell.head)), page, 10)

        return form(request, "leaderboard", answer)

    @app.get("/compare")
    def compare(request: Request, a: str = "", b: str = "") -> Response:
        def answer(_: lookup.Filter) -> Any:
            in_a, in_b = (_conditions(dict(request.query_params), key) for key in ("in_a", "in_b"))
            return comparison.compare(dashboard.database, dashboard.artifacts, a, b, in_a, in_b) if a and b else None

        recent = sa.select(*campaigns.c["id", "name", "submitted_at"]).where(_LISTED, campaigns.c.family != SEARCH)
        choices = rows(dashboard.database, recent.order_by(campaigns.c.submitted_at.desc()).limit(200))
        return form(request, "compare", answer, choices=choices)

    @app.get("/searches")
    def searches(page: Number = 1) -> str:
        columns = campaigns.c["id", "name", "state", "headline", "submitted_at", "findings"]
        query = sa.select(*columns).where(campaigns.c.family == SEARCH).order_by(campaigns.c.submitted_at.desc())
        return dashboard.render("searches", given={}, found=Page(rows(dashboard.database, query), page, 50))


def _conditions(given: dict[str, str], key: str) -> list[str]:
    return [each for each in given.get(key, "").split(";") if each.strip()]

"""A campaign's page as one file, with its styles, scripts and pictures inside."""

import base64
import hashlib

from markupsafe import Markup

from quintain.core.work import Json
from quintain.dashboards import campaign
from quintain.dashboards.pages import STATIC, Dashboard, plotly_script
from quintain.dashboards.verdicts import Cards
from quintain.db.history.comparison import compare

_PANEL_CHARACTERS = 30_000_000


def report(dashboard: Dashboard, name: str, against: str | None = None) -> str:
    """One campaign's page, or the one that sets it beside another."""
    if against:
        found = compare(dashboard.database, dashboard.artifacts, against, name)
        sides = [Cards.of(dashboard, head["id"]) for head in (found.a, found.b)]
        return _whole(dashboard, "compare", {"found": found, "sides": sides, "error": None}, charts=False)
    template, values = campaign.page(dashboard, name)
    return _whole(
        dashboard, template, {**values, "panels": _panels(dashboard, values) if template == "campaign" else {}}
    )


def _panels(dashboard: Dashboard, values: Json) -> dict[int, Markup]:
    panels, room = {}, _PANEL_CHARACTERS
    chosen = sorted(values["cells"], key=lambda cell: cell is not values["chosen"])
    for panel in campaign.panels(dashboard, chosen, values["cells"]):
        html = dashboard.render("cell", served=False, **panel)
        if len(html) > room:
            left_out: Json = {key: [] for key in ("galleries", "tables", "figures", "texts")}
            html = dashboard.render(
                "cell", served=False, **panel | left_out | {"missing": "This file has no room for them."}
            )
        panels[panel["cell"].cell], room = Markup(html), max(0, room - len(html))
    return panels


def _whole(dashboard: Dashboard, template: str, values: Json, charts: bool = True) -> str:
    scripts = [
        Markup(path.read_text(encoding="utf-8")) for path in [*[plotly_script()] * charts, STATIC / "dashboard.js"]
    ]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    inline = {
        "style": Markup((STATIC / "dashboard.css").read_text(encoding="utf-8")),
        "scripts": scripts,
        "policy": f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:",
    }
    return dashboard.render(template, served=False, inline=inline, **values)

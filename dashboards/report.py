"""A campaign's page as one file, with its styles, scripts and pictures inside."""

import base64
import hashlib

from markupsafe import Markup

from quintain.dashboards import campaign
from quintain.dashboards.pages import STATIC, Dashboard, plotly_script

_PANEL_CHARACTERS = 30_000_000


def report(dashboard: Dashboard, name: str) -> str:
    template, values = campaign.page(dashboard, name)
    panels, room = {}, _PANEL_CHARACTERS
    if template == "campaign":
        for panel in campaign.panels(dashboard, sorted(values["cells"], key=lambda cell: cell is not values["chosen"])):
            html = dashboard.render("cell", served=False, **panel)
            if len(html) > room:
                left_out = {"galleries": [], "figures": [], "texts": [], "missing": "This file has no room for them."}
                html = dashboard.render("cell", served=False, **panel | left_out)
            panels[panel["cell"].cell], room = Markup(html), max(0, room - len(html))
    scripts = [Markup(path.read_text(encoding="utf-8")) for path in (plotly_script(), STATIC / "dashboard.js")]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    inline = {
        "style": Markup((STATIC / "dashboard.css").read_text(encoding="utf-8")),
        "scripts": scripts,
        "policy": f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:",
    }
    return dashboard.render(template, served=False, inline=inline, panels=panels, **values)

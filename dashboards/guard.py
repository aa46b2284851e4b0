"""Who may see the dashboard."""

import hashlib
import ipaddress
import secrets
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse

from quintain.dashboards.pages import render

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refusal(request: Request, token: str | None) -> Response | None:
    """The answer to a request that must not reach a page, or None."""
    # A browser lets no other site's page set a header of its own here.
    if request.method not in ("GET", "HEAD") and "x-quintain" not in request.headers:
        return PlainTextResponse("Changes are taken only from the dashboard's own pages.", 403)
    if not token:
        # Any site can point a name of its own at 127.0.0.1, and would then read the pages as its own.
        known = is_loopback(request.url.hostname or "")
        return None if known else PlainTextResponse("Without a token, the dashboard answers only as localhost.", 403)

    # Browsers keep cookies by host and not by port, so each dashboard of a host needs a name of its own.
    proof, cookie = _proof(token), f"quintain-{request.url.port or 80}"
    # In an address a plus sign stands for a space, unless it was escaped.
    typed = request.query_params.get("token", "")
    if any(secrets.compare_digest(_proof(each), proof) for each in (typed, typed.replace(" ", "+"))):
        rest = urlencode([item for item in request.query_params.multi_items() if item[0] != "token"])
        response = RedirectResponse("/" + request.url.path.lstrip("/\\") + f"?{rest}" * bool(rest), 303)
        response.set_cookie(cookie, proof, httponly=True, samesite="lax")
        return response
    bearer = _proof(request.headers.get("authorization", "").removeprefix("Bearer "))
    if any(
        secrets.compare_digest(given.encode(), proof.encode()) for given in (bearer, request.cookies.get(cookie, ""))
    ):
        return None
    return HTMLResponse(render("sign_in", wrong=bool(typed)), 401)


def _proof(token: str) -> str:
    return hashlib.sha256(f"quintain dashboard {token}".encode()).hexdigest()

"""Who may see the dashboard."""

import hashlib
import ipaddress
import secrets
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_COOKIE = "quintain"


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

    proof = _proof(token)
    if secrets.compare_digest(_proof(request.query_params.get("token", "")), proof):
        rest = urlencode([item for item in request.query_params.multi_items() if item[0] != "token"])
        response = RedirectResponse("/" + request.url.path.lstrip("/\\") + f"?{rest}" * bool(rest), 303)
        response.set_cookie(_COOKIE, proof, httponly=True, samesite="lax")
        return response
    bearer = _proof(request.headers.get("authorization", "").removeprefix("Bearer "))
    if any(
        secrets.compare_digest(given.encode(), proof.encode()) for given in (bearer, request.cookies.get(_COOKIE, ""))
    ):
        return None
    return PlainTextResponse("Add ?token=… to the address, with the dashboard's token.", 401)


def _proof(token: str) -> str:
    return hashlib.sha256(f"quintain dashboard {token}".encode()).hexdigest()

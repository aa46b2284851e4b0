"""Requests to a server: paced, counted, capped and retried."""

import random
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, quote, urljoin, urlsplit

import urllib3
from pydantic import Field, model_validator

from quintain.core.errors import QuintainError
from quintain.core.services import Refused, RequestCounter
from quintain.core.spec import Number, Spec
from quintain.core.usercode import environment

type Reader[B] = Callable[[urllib3.BaseHTTPResponse], B]

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET = re.compile(r"auth|key|token|secret|passw|cookie|credential|signature|^(sig|code)$", re.IGNORECASE)
_BUSY = {408, 425, 429, 502, 503, 504, *range(520, 530)}
_STARTING = re.compile(r"not ready|unavailable|loading|unknown model|not found", re.IGNORECASE)
"""What servers say, with a status of 400 or 404, between their start and their model's."""
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.25, 60.0, 3600.0
_PLANNING_RETRIES = 3
_UNCONNECTED = (urllib3.exceptions.ConnectTimeoutError, urllib3.exceptions.ProxyError)
"""The first includes a refused connection and an unknown host."""
_SPACING = 1.02
"""Requests arrive less evenly than they leave, so they leave a little more slowly than the limit allows."""


class Server(Spec):
    """Where a server is, and how it may be asked."""

    url: str
    """The address. Like a header, it may hold `${NAME}`, which is read from the environment and never stored."""
    headers: dict[str, str] = Field(default_factory=dict)
    """Sent with every request, such as `{Authorization: "Bearer ${API_TOKEN}"}`."""
    rate: Number | None = Field(None, gt=0)
    """The most requests a second, from all workers together; `100/60` is 100 a minute."""
    max_requests: int | None = Field(None, ge=1)
    """The most requests in all, checks and retries included. The cells that would need more fail."""
    concurrency: int = Field(4, ge=1, le=256)
    """The most requests under way at once."""
    timeout: Number = Field(30, gt=0, le=3600)
    """Seconds to wait for a connection, or for a reply's next bytes."""
    retries: int = Field(9, ge=0, le=100)
    """How often a request is sent again, after pauses that double from 0.25 s, or as long as `Retry-After` says."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        parts = urlsplit(_VARIABLE.sub("0", self.url))
        if not self.url.startswith("${") and not (parts.scheme in ("http", "https") and parts.hostname):
            raise ValueError("`url` should start with http:// or https:// and a host.")
        if parts.username is not None:
            raise ValueError('`url` holds a user name. Use headers: {Authorization: "Basic ${CREDENTIALS}"}.')
        for key, value in [*self.headers.items(), *parse_qsl(urlsplit(self.url).query)]:
            if _SECRET.search(key) and not _VARIABLE.search(value):
                raise ValueError(f"'{key}' holds a secret, which would be stored. Write ${{NAME}}, and export NAME.")
        return self

    @property
    def service(self) -> str:
        """The name under which its requests are counted."""
        return self.url.partition("?")[0].rstrip("/")


@dataclass
class Request:
    body: bytes | None = None
    """None for a GET."""
    headers: Mapping[str, str] = field(default_factory=dict)
    path: str | None = None
    """In place of the path of the server's URL."""


@dataclass
class _Retry(Exception):
    """Why a request that failed may succeed another time."""

    why: str
    status: int | None = None
    pause: float | None = None


class Connection:
    """Only one step at a time uses a server, so a connection's own pace and count hold for all workers."""

    def __init__(self, server: Server, counter: RequestCounter, progress: Callable[[float], None] | None) -> None:
        """`progress` is called while waiting. Planning has none, and gives up sooner."""
        self._server, self._counter, self._progress = server, counter, progress
        self._secrets: dict[str, str] = {}
        address, mark, query = server.url.partition("?")
        self.url = urlsplit(self._filled(address) + mark + self._filled(query, _quoted))
        self._headers = {"User-Agent": "quintain", **{key: self._filled(text) for key, text in server.headers.items()}}
        local = self.url.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(self.url.netloc)
        proxy = None if local else urllib.request.getproxies().get(self.url.scheme)
        options = {"maxsize": server.concurrency, "timeout": server.timeout, "retries": False}
        self._pool = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)  # type: ignore[arg-type]
        self._threads = ThreadPoolExecutor(server.concurrency)
        self._turn, self._stop = threading.Lock(), threading.Event()
        self._moved: dict[str, str] = {}
        self._spacing = _SPACING / server.rate if server.rate else 0
        self._next = time.monotonic() + self._spacing  # The step before may have sent its last a moment ago.
        self._paused_until = 0.0

    def map[A, B](self, work: Callable[[A], B], items: Sequence[A]) -> list[B]:
        """Run work that sends requests, several at once. The first error ends it, and so does a cancellation."""
        self._stop.clear()
        futures = [self._threads.submit(work, item) for item in items]
        try:
            while True:
                done, left = wait(futures, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not left:
                    return [future.result() for future in futures]
                if self._progress:
                    self._progress(0)
        finally:
            self._stop.set()
            wait([future for future in futures if not future.cancel()])  # So that the count is final.

    def send[B](self, request: Request, read: Reader[B]) -> B:
        """The reply, as `read` gives it. One that it cannot read, such as a gateway's page, is asked for again."""
        tries = 0
        while True:
            try:
                return self._try(request, read)
            except _Retry as failure:
                tries += 1
                self._back_off(failure, tries)

    def _try[B](self, request: Request, read: Reader[B]) -> B:
        asked = self.url._replace(path=request.path or self.url.path).geturl()
        url = self._moved.get(asked, asked)
        reply = self._exchange(url, request)
        if location := reply.get_redirect_location():
            target = urlsplit(urljoin(url, location))
            # Headers and images go to no other server than the one that the user named.
            if target[:2] != self.url[:2] or reply.status not in (307, 308) or target.geturl() == url or url != asked:
                raise self._error(f"redirects to {target._replace(query='').geturl()}. If that is meant, set `url`.")
            self._moved[asked] = target.geturl()
            return self._try(request, read)
        unreadable = ""
        if reply.status < 300:
            try:
                return read(reply)
            except (ValueError, LookupError, TypeError) as error:
                unreadable = f" what cannot be read ({error!r})"
        text = " ".join(self._masked(reply.data.decode(errors="replace")).split())[:300]
        why = f"answered {reply.status}{unreadable}: {text}"
        if reply.status in (401, 403, 407):
            raise self._error(f"{why} See `headers`.")
        if unreadable or reply.status in {500, *_BUSY} or (self._progress and _STARTING.search(text)):
            raise _Retry(why, reply.status, _retry_after(reply))
        raise self._error(why, Refused)

    def _exchange(self, url: str, request: Request) -> urllib3.BaseHTTPResponse:
        self._take_turn()
        method, headers = "GET" if request.body is None else "POST", {**request.headers, **self._headers}
        try:
            return self._pool.urlopen(method, url, body=request.body, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)
            if untrusted or isinstance(error, _UNCONNECTED):
                self._counter.add(-1)
            if untrusted:
                raise self._error(f"is not trusted: {error}. Name its authority in SSL_CERT_FILE.") from None
            raise _Retry(f"did not answer ({type(error).__name__}: {error}).") from None

    def _back_off(self, failure: _Retry, tries: int) -> None:
        """Hold back every request for a while, or give up."""
        planning, retries = self._progress is None, self._server.retries
        if planning and failure.status not in _BUSY:  # Many say 500 of a tensor that does not fit, so it tries others.
            retries = min(retries, _PLANNING_RETRIES)
        way_out = "" if planning else "Resume once it is back."
        if tries > retries:
            kind = Refused if failure.status in (200, 500) else QuintainError
            raise self._error(f"{failure.why} It was asked {tries} times. {way_out}", kind) from None
        if (failure.pause or 0) > (_LONGEST_PAUSE if planning else _LONGEST_RETRY_AFTER):
            raise self._error(f"{failure.why} It asks for a pause of {failure.pause:,.0f} s. {way_out}") from None
        doubled = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (tries - 1)) * random.SystemRandom().uniform(1, 1.25)
        self._paused_until = max(self._paused_until, time.monotonic() + (failure.pause or doubled))

    def _take_turn(self) -> None:
        """Wait until a request may leave, and count it before it does, so that no crash loses it."""
        with self._turn:
            while (left := max(self._next, self._paused_until) - time.monotonic()) > 0 and not self._stop.wait(left):
                pass
            if self._stop.is_set():
                raise QuintainError("The request is no longer wanted.")
            if self._server.max_requests and self._counter.total >= self._server.max_requests:
                raise self._error(f"has been sent the {self._server.max_requests:,} requests of `max_requests`.")
            self._counter.add(1)
            self._next = time.monotonic() + self._spacing

    def _filled(self, text: str, written: Callable[[str], str] = str) -> str:
        def value(match: re.Match[str]) -> str:
            found = self._secrets[match[1]] = environment.secret(match[1]).strip()
            if not found or not found.isascii() or not found.isprintable():
                raise QuintainError(f"The variable {match[1]} is blank, or holds what no request can.")
            return written(found)

        return _VARIABLE.sub(value, text)

    def _masked(self, text: str) -> str:
        """Without the secrets, which a server may repeat as they are, in a URL or in JSON."""
        for name, value in sorted(self._secrets.items(), key=lambda secret: -len(secret[1])):
            for form in (value, _quoted(value), value.replace("/", "\\/")):
                text = text.replace(form, f"${{{name}}}")
        return text

    def _error(self, text: str, kind: type[QuintainError] = QuintainError) -> QuintainError:
        return kind(f"{self._server.service} {self._masked(text)}".strip())


def _quoted(text: str) -> str:
    return quote(text, safe="")


def _retry_after(reply: urllib3.BaseHTTPResponse) -> float | None:
    """In seconds, whether it is given as a date, as whole seconds or, against the standard, as a fraction."""
    text = reply.headers.get("Retry-After", "").strip()
    try:
        return float(text) if re.fullmatch(r"\d+\.?\d*", text) else urllib3.Retry().parse_retry_after(text)
    except urllib3.exceptions.InvalidHeader:
        return None

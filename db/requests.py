"""Requests from clients to the supervisor. They go through SQL, so that a client needs no Ray."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable

import sqlalchemy as sa

from quintain.core.work import Json
from quintain.db.database import Database
from quintain.db.outages import Unavailable
from quintain.db.schema import requests

_ABANDONED_SECONDS = 3600


def call(database: Database, body: Json, meanwhile: Callable[[], object]) -> Json:
    """Ask, and wait for the reply. `meanwhile` may raise to give up."""
    request = uuid.uuid4().hex
    this = requests.c.id == request
    with database.write() as connection:
        connection.execute(requests.delete().where(requests.c.asked < database.clock - _ABANDONED_SECONDS))
        connection.execute(requests.insert().values(id=request, asked=database.clock, question=body))
    asked = time.monotonic()
    try:
        while True:
            time.sleep(min(0.1, 0.002 + (time.monotonic() - asked) / 10))
            with database.read() as connection:
                if reply := connection.scalar(sa.select(requests.c.reply).where(this)):
                    return dict(reply)
            meanwhile()
    finally:
        with contextlib.suppress(Unavailable), database.write() as connection:
            connection.execute(requests.delete().where(this))


def oldest(database: Database, besides: Iterable[str] = ()) -> tuple[str, Json] | None:
    unanswered = requests.c.reply.is_(None), *(requests.c.id != each for each in besides)
    query = sa.select(requests.c.id, requests.c.question).where(*unanswered)
    with database.read() as connection:
        row = connection.execute(query.order_by(requests.c.asked).limit(1)).first()
    return (row.id, row.question) if row else None


def answer(database: Database, request: str, reply: Json) -> None:
    with database.write() as connection:
        connection.execute(requests.update().where(requests.c.id == request).values(reply=reply))

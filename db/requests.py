"""Questions from clients to the supervisor. They go through SQL, so that a client needs no Ray."""

import uuid

import sqlalchemy as sa

from quintain.core.work import Json
from quintain.db.database import Database
from quintain.db.schema import requests

_ABANDONED_SECONDS = 3600


def ask(database: Database, question: Json) -> str:
    request = uuid.uuid4().hex
    with database.write() as connection:
        connection.execute(requests.delete().where(requests.c.asked < database.clock - _ABANDONED_SECONDS))
        connection.execute(requests.insert().values(id=request, asked=database.clock, question=question))
    return request


def reply_to(database: Database, request: str) -> Json | None:
    with database.read() as connection:
        reply: Json | None = connection.scalar(sa.select(requests.c.reply).where(requests.c.id == request))
    return reply


def withdraw(database: Database, request: str) -> None:
    with database.write() as connection:
        connection.execute(requests.delete().where(requests.c.id == request))


def oldest(database: Database) -> tuple[str, Json] | None:
    query = sa.select(requests.c.id, requests.c.question).where(requests.c.reply.is_(None))
    with database.read() as connection:
        row = connection.execute(query.order_by(requests.c.asked).limit(1)).first()
    return (row.id, row.question) if row else None


def answer(database: Database, request: str, reply: Json) -> None:
    with database.write() as connection:
        connection.execute(requests.update().where(requests.c.id == request).values(reply=reply))

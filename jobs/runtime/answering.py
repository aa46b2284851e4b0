"""Answering clients' requests for plans, each on a thread of its own, so that a slow one holds up no other."""

import contextlib
import threading
import time
import traceback
from typing import TYPE_CHECKING

from quintain.core.campaign import Execution
from quintain.core.errors import redact
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.work import Json
from quintain.db import requests
from quintain.db.outages import Unavailable, retrying
from quintain.jobs.runtime.supervisor import Supervisor

if TYPE_CHECKING:
    from quintain.cluster.pool import RayPool

_PLANNING_SECONDS = 300.0


def answer_requests(supervisor: Supervisor, pool: "RayPool", attempts: int, over: threading.Event) -> None:
    database, answered = supervisor.queue.database, 0.0
    answering: dict[str, threading.Thread] = {}

    def answer(identity: str, body: Json) -> None:
        nonlocal answered
        try:
            if "execution" in body:
                reply = PlanReply(error=pool.refusal(Execution(**body["execution"])))
            else:
                reply = pool.plan(PlanRequest(**body), _PLANNING_SECONDS, attempts)
        except Exception:
            reply = PlanReply(error=f"The supervisor could not answer.\n{traceback.format_exc()}")
        if over.is_set():  # The next supervisor answers.
            return
        told = PlanReply(error=redact(reply.error)) if reply.error else reply
        with contextlib.suppress(Unavailable):
            retrying(lambda: requests.answer(database, identity, told.dump()))
        answered = time.monotonic()
        supervisor.expect()
        pool.wake()

    while not over.is_set():
        answering = {identity: thread for identity, thread in answering.items() if thread.is_alive()}
        try:
            if request := requests.oldest(database, besides=answering):
                answering[request[0]] = thread = threading.Thread(target=answer, args=request, daemon=True)
                thread.start()
                thread.join(0.1)  # Most take less, and looking for more meanwhile would slow them.
                continue
        except Unavailable:
            pass
        except Exception:  # Were this thread to end, every submission would hang behind a supervisor that looks well.
            print(redact(traceback.format_exc()), flush=True)
            over.wait(1)
        idle = 0.015 if database.sqlite else 0.05
        over.wait(0.002 if time.monotonic() - answered < 0.2 else idle)  # A client that shipped files asks again.

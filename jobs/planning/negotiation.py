"""The client's side of planning: shipping the files that a planner wants, until it gives a plan."""

from typing import Protocol

from quintain.core.errors import QuintainError
from quintain.core.files import Code
from quintain.core.plan import Plan, PlanReply, PlanRequest, Shipped
from quintain.core.submission import Submission
from quintain.jobs.planning.document import JobFile
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.shipping import ship, ship_images


class PlanService(Protocol):
    def plan(self, request: PlanRequest) -> PlanReply: ...

    def sees_files(self) -> bool:
        """Whether it runs on this machine."""


def negotiate(
    document: JobFile,
    files: Shipped,
    submission: Submission,
    inputs: InputCache,
    planner: PlanService,
    here: PlanService,
) -> Plan:
    """`files` gains all that is shipped.

    What a user's code depends on can be learnt only on this machine, so with a remote planner such a campaign is
    planned `here`. If that fails, as it does where only the nodes have a library, the remote one goes on from what
    was learnt until then.
    """

    def ask(service: PlanService, watch: bool) -> PlanReply:
        request = PlanRequest(document=document.content, files=files, submission=submission, watch=watch)
        reply = service.plan(request)
        if not (reply.wanted or reply.images):
            files.update(reply.watched)
        files.update({name: ship(name, document.folder, inputs) for name in reply.wanted})
        try:
            ship_images(reply.images, files, inputs)
        except QuintainError as error:
            raise QuintainError(f"{document.origin}: {error}") from error
        return reply

    local, tried_here = planner.sees_files(), False
    while True:
        watch_here = not (local or tried_here) and any(name.startswith(f"{Code.role}:") for name in files)
        reply = ask(here, True) if watch_here else ask(planner, local)
        if reply.plan:
            return reply.plan.replace(notes=(*reply.plan.notes, *dict.fromkeys(inputs.repairs)))
        if reply.error and not watch_here:
            raise QuintainError(f"{document.origin}: {reply.error}")
        tried_here |= bool(reply.error)

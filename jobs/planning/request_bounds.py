"""The most requests that a plan can send to each server."""

from collections.abc import Mapping

from quintain.core.plan import Plan
from quintain.core.work import Json

_OPENING = 1
"""A step may first make sure that the server still has the same model."""


def request_bounds(plan: Plan, sent: Mapping[str, int]) -> list[Json]:
    """`sent` are those of planning, which a run sends too. `most` holds if no request has to be sent again.

    A bound is None where a step does not say how many images it can send, and no cap is set.
    """
    bounds = []
    for name in dict.fromkeys(step.service.name for step in plan.steps if step.service):
        own = [(step.service, step.queries) for step in plan.steps if step.service and step.service.name == name]
        cap = max(service.cap or float("inf") for service, _ in own)
        counts = [
            (float("inf") if queries is None else queries + _OPENING, 1 + service.retries) for service, queries in own
        ]
        totals = sum(queries for queries, _ in counts), sum(queries * tries for queries, tries in counts)
        most, retried = (min(cap, sent.get(name, 0) + total) for total in totals)
        limits = {"most": most, "most_with_retries": retried}
        finite = {key: None if limit == float("inf") else limit for key, limit in limits.items()}
        bounds.append({"url": name, "sent": sent.get(name, 0), **finite})
    return bounds


def in_words(bound: Json) -> str:
    probed = f"Planning has just sent {bound['sent']:,}."
    if bound["most"] is None:
        return f"The requests to {bound['url']} have no known bound. Set `max_requests`. {probed}"
    return (
        f"A run sends at most {bound['most']:,} requests to {bound['url']}, checks included, "
        f"or {bound['most_with_retries']:,} if each is retried as often as it may be. {probed}"
    )

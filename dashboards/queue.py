"""What the queue's page shows."""

import threading
import time
from collections import deque

from quintain.core.work import Json
from quintain.dashboards.pages import Dashboard
from quintain.db import activity, mirror
from quintain.db.campaigns import statuses

_WINDOW = 120.0
_RECENT = 10


class StepRate:
    """Steps a minute, from how the counts have moved while someone was watching."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, dict[str, int]]] = deque()
        self._lock = threading.Lock()

    def measure(self, counts: dict[str, int], now: float) -> dict[str, float]:
        with self._lock:
            self._seen.append((now, counts))
            while self._seen[0][0] < now - _WINDOW:
                self._seen.popleft()
            rates = {}
            for campaign, count in counts.items():
                then, earlier = next((when, seen[campaign]) for when, seen in self._seen if campaign in seen)
                if now - then >= 1:
                    rates[campaign] = 60 * (count - earlier) / (now - then)
            return rates


def page(dashboard: Dashboard, rate: StepRate) -> Json:
    active = statuses(dashboard.database, active=True)
    return {
        "active": sorted(active, key=lambda row: (row["state"] != "running", -row["priority"], row["submitted_at"])),
        "recent": activity.last_ended(dashboard.database, _RECENT),
        "rates": rate.measure(activity.computed_steps(dashboard.database), time.monotonic()),
        "supervisors": activity.supervisors(dashboard.database),
        "backlog": mirror.backlog(dashboard.database),
    }

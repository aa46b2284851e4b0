"""How the supervisor describes a worker to the process that will be one, without importing torch itself."""

from dataclasses import dataclass
from pathlib import Path

from quintain.core import versions
from quintain.core.work import Runner
from quintain.jobs.runtime.deployment import daemon_of
from quintain.jobs.settings import Settings


@dataclass(frozen=True, repr=False)  # Ray prints arguments in errors, and the store's URL may hold a password.
class WorkerConfig:
    """All that a worker is told. It never learns of the database."""

    artifacts: str
    home: str | None
    """The workspace, if the workers are on the machine that has it."""
    daemon: Path | None
    """The folder of a local cluster's daemon, which has the submitters' environment variables."""
    model_memory: float | None
    versions: dict[str, str]

    @classmethod
    def of(cls, settings: Settings, inline: bool = True) -> "WorkerConfig":
        home = str(settings.home) if inline or not settings.ray_address else None
        daemon = daemon_of(settings).folder if home and not inline else None
        return cls(settings.artifacts, home, daemon, settings.model_memory, versions.installed())

    def __call__(self, gpu_share: float) -> Runner:
        from quintain.jobs.runtime.worker import Worker

        return Worker(self.artifacts, self.home, self.daemon, self.model_memory, self.versions, gpu_share)

"""How the supervisor describes a worker to the process that will be one, without importing torch itself."""

from dataclasses import dataclass

from quintain.core import versions
from quintain.core.work import Runner
from quintain.jobs.settings import Settings


@dataclass(frozen=True, repr=False)  # Ray prints arguments in errors, and the store's URL may hold a password.
class WorkerConfig:
    """All that a worker is told. It never learns of the database."""

    artifacts: str
    home: str | None
    """The workspace, if the workers are on the machine that has it."""
    model_memory: float | None
    versions: dict[str, str]

    @classmethod
    def of(cls, settings: Settings) -> "WorkerConfig":
        home = None if settings.ray_address and settings.executor == "ray" else str(settings.home)
        return cls(settings.artifacts, home, settings.model_memory, versions.installed())

    def __call__(self, gpu_share: float) -> Runner:
        from quintain.jobs.runtime.worker import Worker

        return Worker(self.artifacts, self.home, self.model_memory, self.versions, gpu_share)

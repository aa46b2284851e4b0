"""What a running step can ask of its worker: inputs, earlier results, models and checkpoints."""

import dataclasses
import functools
import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from quintain.core import keys, registry, session
from quintain.core.batching import Batcher
from quintain.core.errors import QuintainError
from quintain.core.files import Code, Files, digest
from quintain.core.folders import Folder
from quintain.core.session import Usage
from quintain.core.spec import Method
from quintain.core.steps import Array, Model, Ref
from quintain.core.submission import Submission
from quintain.core.usercode import bundle, installed
from quintain.core.work import Json, Outputs, Remote
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.runtime.model_cache import ModelCache


@dataclasses.dataclass(frozen=True)
class ModelReference:
    """All that a host needs to load a model."""

    model: Json
    reads: dict[str, Outputs]
    plugins: list[Json]
    cpu: bool
    submission: Submission

    @functools.cached_property
    def name(self) -> str:
        """Under which it is kept. Like a key, it is blind to paths and comments."""
        return digest([keys.without_paths([self.model, self.plugins]), self.reads, self.cpu, self.submission.installed])


@functools.lru_cache(maxsize=64)
def read_reference(reference: str) -> ModelReference:
    fields = json.loads(reference)
    return ModelReference(**{**fields, "submission": Submission(**fields["submission"])})


class StepRunner(Protocol):
    """What a step's context needs of its worker."""

    artifacts: Artifacts
    inputs: InputCache
    models: ModelCache
    device: str

    def model(self, reference: str) -> Batcher: ...


class StepContext:
    def __init__(
        self,
        worker: StepRunner,
        key: str,
        reads: dict[str, Outputs],
        plugins: list[Json],
        submission: Submission,
        device: str,
        report: Callable[[float], None],
        host: Remote | None,
    ) -> None:
        self._worker, self._key, self._reads, self._plugins, self._host = worker, key, reads, plugins, host
        self.device = device
        self._report = report
        self.references: list[str] = []
        self._connected: dict[str, Batcher] = {}
        self.checkpointed = self.resumed = False
        self._submission = submission

    def parse(self, base: type[Method], spec: Json) -> Any:
        """A step or a model, with the classes that the campaign was planned with."""
        planned, models = self._submission.installed, self._worker.models
        bundle.deactivate()
        if planned != installed.digests:
            registry.reload_plugins()
        registry.activate([models.plugin(Code(**code), self._submission, session.current()) for code in self._plugins])
        parsed = base.parse(spec)
        classes = keys.classes_of(parsed.walk())
        session.current().usage.add(Usage([cls.__bundle__ for cls in classes if cls.__bundle__]))
        for package in {cls.__module__.partition(".")[0] for cls in classes} & planned.keys():
            if planned[package] != installed.digests.get(package):
                variables = "".join(f", or the variable {name}," for name in installed.variables_of(package))
                raise QuintainError(
                    f"The installed plug-in {package}{variables} is not the same on {socket.gethostname()} as when "
                    "the campaign was planned. Make it the same everywhere, and submit again."
                )
        return parsed

    def fetch(self, files: Files) -> Path:
        return self._worker.inputs.fetch(files)

    def folder(self, files: Files) -> Folder:
        return self._worker.inputs.folder(files)

    def has(self, ref: Ref) -> bool:
        return ref.key in self._reads

    def table(self, ref: Ref, name: str, columns: list[str] | None = None) -> pa.Table:
        return self._worker.artifacts.table(self._reads[ref.key][name], columns)

    def data(self, ref: Ref, name: str) -> bytes:
        return self._worker.artifacts.data(self._reads[ref.key][name])

    def forward(self, model: Model) -> Callable[..., Array]:
        if served := self._served(model):
            return served
        reference, host = self._reference(model), self._host
        if host is None:
            return self._worker.model(reference)
        return lambda inputs, seeds=None, **arguments: host.forward(reference, inputs, seeds, arguments)

    def load(self, model: Model) -> Any:
        if served := self._served(model):
            return served.loaded
        assert self._host is None, "A step that loads a model must say `resident` in its needs."
        return self._worker.model(self._reference(model)).loaded

    def progress(self, fraction: float) -> None:
        self._report(fraction)

    def checkpoint(self, state: bytes) -> None:
        self.checkpointed = True
        self._worker.artifacts.save_checkpoint(self._key, state)

    def restore(self) -> bytes | None:
        state = self._worker.artifacts.checkpoint(self._key)
        self.resumed = state is not None
        return state

    def _served(self, model: Model) -> Batcher | None:
        """A model behind a server is loaded with this context, so that its step can be cancelled while it waits."""
        if not any(part.service for part in model.parts(Model)):
            return None
        if (name := model.model_dump_json()) not in self._connected:
            self._connected[name] = Batcher(model.load(self))
        return self._connected[name]

    def _reference(self, model: Model) -> str:
        reads = {ref.key: self._reads[ref.key] for ref in model.parts(Ref)}
        cpu = self.device == "cpu" and self._worker.device != "cpu"
        wanted = ModelReference(model.dump(), reads, self._plugins, cpu, self._submission)
        reference = json.dumps(wanted, default=vars, sort_keys=True)
        if reference not in self.references:
            self.references.append(reference)
        return reference

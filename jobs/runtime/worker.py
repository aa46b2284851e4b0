"""The worker: runs steps and keeps models loaded, in a host, a task or the inline executor."""

import contextlib
import ctypes
import dataclasses
import errno
import functools
import gc
import json
import os
import platform
import socket
import sys
import time
import traceback
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from quintain.cluster import environments
from quintain.cluster.daemon import Daemon
from quintain.core import keys, registry, session, versions
from quintain.core.batching import Batcher
from quintain.core.errors import Damaged, Interrupted, Lost, QuintainError, out_of_memory
from quintain.core.files import Code, Files, digest
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.session import Session, Usage
from quintain.core.spec import Method
from quintain.core.steps import Array, Model, Output, Ref, Step
from quintain.core.submission import Submission
from quintain.core.usercode import bundle, environment, installed
from quintain.core.work import Assignment, Failure, Json, Outputs, Remote, StepResult
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning import planner
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.runtime.model_cache import CachedModel, ModelCache

_CPU_MODEL_GIB = 2.0


class Worker:
    def __init__(
        self,
        artifacts: str,
        home: str | None,
        daemon: Path | None,
        model_memory: float | None,
        expected: dict[str, str],
        gpu_share: float,
    ) -> None:
        """With `home` and no `daemon`, this process is the submitter's own."""
        self._expected_versions = expected
        self.artifacts = Artifacts(artifacts)
        self.inputs = InputCache(self.artifacts, Path(home or "~/.quintain").expanduser())
        self._daemon = daemon and Daemon(daemon)
        self._has_submitters_variables = bool(home and not daemon)
        self._submission = Submission()
        _initial_variables()
        self.device = "cuda" if gpu_share and torch.cuda.is_available() else "cpu"
        model_bytes = (model_memory or _CPU_MODEL_GIB) * 2**30
        self._processor = platform.machine()
        if self.device == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # Reduced precision is opt-in.
            self._processor = torch.cuda.get_device_name()
            if not model_memory:  # The other half is for activations.
                model_bytes = torch.cuda.get_device_properties().total_memory * gpu_share / 2
        self.models = ModelCache(model_bytes)
        keep_freed_memory()

    def warm(self, fully: bool) -> None:
        for method in registry.everything():
            method.model_rebuild()
            if fully and issubclass(method, Method):
                method.warm()
        gc.freeze()  # Or each full collection during a step would walk all that was imported.

    @contextlib.contextmanager
    def _session(self, submission: Submission, starting: bool, watched: Container[str] = ()) -> Iterator[Session]:
        """Work for one submission. `starting` is false for a further query of a hosted model."""
        starting |= submission != self._submission
        if self._daemon and starting:
            variables = environments.fetch(self._daemon, submission.id)
            self._has_submitters_variables = variables is not None
            environment.adopt(variables or _initial_variables())
        if starting:
            self.inputs.begin(submission.id)
        self._submission = submission
        with Session(self.inputs, self._has_submitters_variables, watched).entered() as entered:
            yield entered

    def plan(self, request: PlanRequest) -> PlanReply:
        code = (stored for name, stored in request.files.items() if name.startswith(f"{Code.role}:"))
        watched = {stored["manifest"] for stored in code if request.watch and "manifest" in stored}
        try:
            with self._session(request.submission, True, watched), contextlib.redirect_stdout(sys.stderr):
                registry.reload_plugins()
                reply = planner.plan(request.replace(gpu=request.gpu or self.device == "cuda"), self.inputs)
        except (Exception, SystemExit):
            reply = PlanReply(error=f"Planning crashed.\n{traceback.format_exc()}")
        return reply.replace(error=self._told(reply.error)) if reply.error else reply

    def run(self, assignment: Assignment, report: Callable[[float], None], host: Remote | None) -> StepResult | Failure:
        try:
            with self._session(assignment.submission, True):
                return self._run(assignment, report, host)
        except Interrupted:
            return Failure("stopped", "It was stopped.")
        except Lost as error:
            return Failure("lost", f"It was lost: {error}.")
        except Damaged as error:
            return Failure("damaged", str(error), error.artifact)
        except QuintainError as error:
            return Failure("mistake", self._told(str(error)))
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                return Failure("mistake", f"A disk of {socket.gethostname()} is full. Free some space, then resume.")
            return Failure("crash", self._told(traceback.format_exc()))

    def _told(self, message: str) -> str:
        """A message as it may be stored: with the user's own paths, and no variable's value."""
        return environment.masked(self.inputs.with_original_paths(message))

    def _run(self, assignment: Assignment, report: Callable[[float], None], host: Remote | None) -> StepResult:
        if difference := versions.mismatch(versions.installed(), self._expected_versions):
            raise QuintainError(
                f"The node {socket.gethostname()} has {difference} in the supervisor. "
                "Install one version everywhere, then restart with `quintain cluster down` and `up`."
            )
        start = time.perf_counter()
        torch.set_num_threads(assignment.needs.threads)
        device = "cpu" if assignment.execution.device == "cpu" else self.device
        submission = assignment.submission
        # A fresh run resumes from its own checkpoints alone.
        key = f"{assignment.key}-{submission.id}" if submission.fresh else assignment.key
        context = _Context(self, key, assignment.reads, assignment.plugins, submission, device, report, host)
        step = context.parse(Step, assignment.spec)
        output = self._without_values(step.run(context))
        outputs = {name: self.artifacts.put(content) for name, content in output.items()}
        if context.checkpointed or context.resumed:
            self.artifacts.drop_checkpoint(key)

        samples: Any = output.get("samples")
        provenance = {"placement": "remote" if host else "beside", "node": socket.gethostname(), "pid": os.getpid()}
        described = (host or self).describe(context.references)
        described["notes"] += ["resumed from a checkpoint"] * context.resumed
        unkeyed = described.pop("unkeyed") + session.current().usage.unkeyed(self.inputs)
        log = [
            *described.pop("repairs"),
            *self.inputs.repairs,
            *(f"{each} Its results are not cached." for each in unkeyed),
        ]
        return StepResult(
            outputs=outputs,
            seconds=time.perf_counter() - start,
            provenance={**provenance, **described, "torch": str(torch.__version__), "submission": submission.id},
            summary=json.loads(output["summary"]) if "summary" in output else None,
            uncacheable=bool(unkeyed) or (samples is not None and "error" in samples["outcome"].to_pylist()),
            log=tuple(dict.fromkeys(log)),
        )

    def _without_values(self, output: Output) -> Output:
        samples = output.get("samples")
        if not isinstance(samples, pa.Table) or "error" not in samples.column_names:
            return output
        column = samples.field("error")
        errors = pa.array([error and self._told(error) for error in samples["error"].to_pylist()], column.type)
        return {**output, "samples": samples.set_column(samples.column_names.index("error"), column, errors)}

    def forward(self, reference: str, inputs: Any, seeds: Any, arguments: Json) -> Any:
        torch.set_num_threads(1)
        try:
            with self._session(_parsed(reference).submission, False) as current:
                model = self._model(reference)
                try:
                    return model.batcher(inputs, seeds, **arguments)
                finally:
                    model.usage.add(current.usage)  # It may have asked another model.
        except Exception as error:  # The task that asked has not read the variables, so it cannot hide them.
            if (told := environment.masked(str(error))) == str(error):
                raise
            kind = next((kind for kind in (QuintainError, OSError) if isinstance(error, kind)), RuntimeError)
            raise kind(told) from None

    def describe(self, references: list[str]) -> Json:
        loaded = [model for reference in references if (model := self.models.peek(_parsed(reference).name))]
        return {
            "device": f"{self.device} ({self._processor})",
            "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "host_pid": os.getpid(),
            "notes": [note for model in loaded for note in model.batcher.notes],
            "unkeyed": [why for model in loaded for why in model.usage.unkeyed(self.inputs)],
            "repairs": list(self.inputs.repairs),
        }

    def model(self, reference: str) -> Batcher:
        return self._model(reference).batcher

    def _model(self, reference: str) -> CachedModel:
        wanted, current = _parsed(reference), session.current()
        model = self.models.model(wanted.name, self._submission, current, lambda: self._load(wanted))
        current.usage.add(model.usage)
        for own in model.usage.bundles[:1]:  # Libraries such as pickle look its modules up by name.
            own.activate()
        return model

    def _load(self, wanted: "_Reference") -> CachedModel:
        device = "cpu" if wanted.cpu else self.device
        try:
            with Session(self.inputs, self._has_submitters_variables).entered() as own:
                context = _Context(
                    self, "", wanted.reads, wanted.plugins, wanted.submission, device, lambda _: None, None
                )
                model = context.parse(Model, wanted.model)
                batcher = Batcher(model.load(context))
            return CachedModel(own.usage, self._submission.id, batcher)
        except (QuintainError, MemoryError):
            raise
        except Exception as error:
            if out_of_memory(error):
                raise
            # An OSError fails the step; anything else would be blamed on the sample that was being asked.
            raise OSError(f"Loading the model failed.\n{traceback.format_exc()}") from None


@dataclasses.dataclass(frozen=True)
class _Reference:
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
def _parsed(reference: str) -> _Reference:
    fields = json.loads(reference)
    return _Reference(**{**fields, "submission": Submission(**fields["submission"])})


@functools.cache
def _initial_variables() -> dict[str, str]:
    return dict(os.environ)


class _Context:
    def __init__(
        self,
        worker: Worker,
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
        wanted = _Reference(model.dump(), reads, self._plugins, cpu, self._submission)
        reference = json.dumps(wanted, default=vars, sort_keys=True)
        if reference not in self.references:
            self.references.append(reference)
        return reference


@functools.cache
def keep_freed_memory() -> None:
    """By default glibc hands large tensors back to the kernel, and every forward pass faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**29), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)

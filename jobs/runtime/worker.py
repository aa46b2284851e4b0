"""The worker: runs steps and keeps models loaded, in a host, a task or the inline executor."""

import contextlib
import ctypes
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
from quintain.core import registry, session, versions
from quintain.core.batching import Batcher
from quintain.core.errors import Damaged, Interrupted, Lost, QuintainError, out_of_memory
from quintain.core.files import Code
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.session import Session
from quintain.core.spec import Method
from quintain.core.steps import Model, Output, Step
from quintain.core.submission import Submission
from quintain.core.usercode import environment
from quintain.core.work import Assignment, Failure, Json, Remote, StepResult
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning import planner
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.runtime.model_cache import CachedModel, ModelCache
from quintain.jobs.runtime.step_context import ModelReference, StepContext, read_reference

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
        context = StepContext(self, key, assignment.reads, assignment.plugins, submission, device, report, host)
        step = context.parse(Step, assignment.spec)
        output = self._without_values(step.run(context))
        self.inputs.confirm()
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
            with self._session(read_reference(reference).submission, False) as current:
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
        loaded = [model for reference in references if (model := self.models.peek(read_reference(reference).name))]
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
        wanted, current = read_reference(reference), session.current()
        model = self.models.model(wanted.name, self._submission, current, lambda: self._load(wanted))
        current.usage.add(model.usage)
        for own in model.usage.bundles[:1]:  # Libraries such as pickle look its modules up by name.
            own.activate()
        return model

    def _load(self, wanted: ModelReference) -> CachedModel:
        device = "cpu" if wanted.cpu else self.device
        try:
            with Session(self.inputs, self._has_submitters_variables).entered() as own:
                context = StepContext(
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


@functools.cache
def _initial_variables() -> dict[str, str]:
    return dict(os.environ)


@functools.cache
def keep_freed_memory() -> None:
    """By default glibc hands large tensors back to the kernel, and every forward pass faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**29), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)

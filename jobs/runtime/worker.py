"""The worker: runs steps and keeps models loaded, in a host, a task or the inline executor."""

import ctypes
import errno
import functools
import gc
import json
import os
import platform
import socket
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from quintain.core import registry, versions
from quintain.core.batching import Batcher
from quintain.core.errors import Interrupted, Lost, QuintainError, out_of_memory
from quintain.core.files import Code, Files, use_plugins
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.spec import Method
from quintain.core.steps import Array, Model, Ref, Step
from quintain.core.work import Assignment, Failure, Json, Outputs, Remote, StepResult
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning import planner
from quintain.jobs.planning.shipping import InputCache

_CPU_MODEL_GIB = 2.0


class Worker:
    def __init__(
        self, artifacts: str, home: str | None, model_memory: float | None, expected: dict[str, str], gpu_share: float
    ) -> None:
        self._expected_versions = expected
        self.artifacts = Artifacts(artifacts)
        self.inputs = InputCache(self.artifacts, Path(home or "~/.quintain").expanduser() / "inputs")
        self.device = "cuda" if gpu_share and torch.cuda.is_available() else "cpu"
        self._model_bytes = (model_memory or _CPU_MODEL_GIB) * 2**30
        self._processor = platform.machine()
        if self.device == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # Reduced precision is opt-in.
            self._processor = torch.cuda.get_device_name()
            if not model_memory:  # The other half is for activations.
                self._model_bytes = torch.cuda.get_device_properties().total_memory * gpu_share / 2
        self._models: OrderedDict[str, Batcher] = OrderedDict()
        keep_freed_memory()

    def warm(self, fully: bool) -> None:
        for method in registry.everything():
            method.model_rebuild()
            if fully and issubclass(method, Method):
                method.warm()
        gc.freeze()  # Or each full collection during a step would walk all that was imported.

    def plan(self, request: PlanRequest) -> PlanReply:
        try:
            return planner.plan(request, self.inputs)
        except Exception:
            return PlanReply(error=f"Planning crashed.\n{traceback.format_exc()}")

    def run(self, assignment: Assignment, report: Callable[[float], None], host: Remote | None) -> StepResult | Failure:
        try:
            return self._run(assignment, report, host)
        except Interrupted:
            return Failure("stopped", "It was stopped.")
        except Lost as error:
            return Failure("lost", f"It was lost: {error}.")
        except QuintainError as error:
            return Failure("mistake", str(error))
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                return Failure("mistake", f"A disk of {socket.gethostname()} is full. Free some space, then resume.")
            return Failure("crash", traceback.format_exc())

    def _run(self, assignment: Assignment, report: Callable[[float], None], host: Remote | None) -> StepResult:
        if difference := versions.mismatch(versions.installed(), self._expected_versions):
            raise QuintainError(
                f"The node {socket.gethostname()} has {difference} in the supervisor. "
                "Install one version everywhere, then restart with `quintain cluster down` and `up`."
            )
        start = time.perf_counter()
        torch.set_num_threads(assignment.needs.threads)
        device = "cpu" if assignment.execution.device == "cpu" else self.device
        context = _Context(self, assignment.key, assignment.reads, assignment.plugins, device, report, host)
        output = Step.parse(assignment.spec).run(context)
        outputs = {name: self.artifacts.put(content) for name, content in output.items()}
        if context.checkpointed or context.resumed:
            self.artifacts.drop_checkpoint(assignment.key)

        samples: Any = output.get("samples")
        provenance = {"placement": "remote" if host else "beside", "node": socket.gethostname(), "pid": os.getpid()}
        described = (host or self).describe(context.references)
        described["notes"] += ["resumed from a checkpoint"] * context.resumed
        return StepResult(
            outputs=outputs,
            seconds=time.perf_counter() - start,
            provenance={**provenance, **described, "torch": str(torch.__version__)},
            summary=json.loads(output["summary"]) if "summary" in output else None,
            uncacheable=samples is not None and "error" in samples["outcome"].to_pylist(),
        )

    def forward(self, reference: str, inputs: Any, seeds: Any, arguments: Json) -> Any:
        torch.set_num_threads(1)
        return self.model(reference)(inputs, seeds, **arguments)

    def describe(self, references: list[str]) -> Json:
        loaded = [self._models[reference] for reference in references if reference in self._models]
        return {
            "device": f"{self.device} ({self._processor})",
            "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "host_pid": os.getpid(),
            "notes": [note for model in loaded for note in model.notes],
        }

    def model(self, reference: str) -> Batcher:
        """The loaded model. Loading one evicts the least recently used that no longer fit."""
        if reference not in self._models:
            try:
                self._models[reference] = self._load(reference)
            except (MemoryError, RuntimeError) as error:
                if not self._models or not out_of_memory(error):
                    raise
                self._models.clear()
            if not self._models:  # Outside the handler, whose traceback holds the half-built model.
                gc.collect()
                self._models[reference] = self._load(reference)
            while (
                len(self._models) > 1
                and sum(model.loaded.nbytes for model in self._models.values()) > self._model_bytes
            ):
                self._models.popitem(last=False)
                gc.collect()  # A traced module refers to itself.
        self._models.move_to_end(reference)
        return self._models[reference]

    def _load(self, reference: str) -> Batcher:
        parts = json.loads(reference)
        device = "cpu" if parts["cpu"] else self.device
        context = _Context(self, "", parts["reads"], parts["plugins"], device, lambda _: None, None)
        try:
            return Batcher(Model.parse(parts["model"]).load(context))
        except (QuintainError, MemoryError):
            raise
        except Exception as error:
            if out_of_memory(error):
                raise
            # An OSError fails the step; anything else would be blamed on the sample that was being asked.
            raise OSError(f"Loading the model failed.\n{traceback.format_exc()}") from None


class _Context:
    def __init__(
        self,
        worker: Worker,
        key: str,
        reads: dict[str, Outputs],
        plugins: list[Json],
        device: str,
        report: Callable[[float], None],
        host: Remote | None,
    ) -> None:
        self._worker, self._key, self._reads, self._plugins, self._host = worker, key, reads, plugins, host
        self.device = device
        self._report = report
        self.references: list[str] = []
        self.checkpointed = self.resumed = False
        use_plugins(tuple(Code(**code) for code in plugins), worker.inputs)

    def fetch(self, files: Files) -> Path:
        return self._worker.inputs.fetch(files)

    def has(self, ref: Ref) -> bool:
        return ref.key in self._reads

    def table(self, ref: Ref, name: str, columns: list[str] | None = None) -> pa.Table:
        return self._worker.artifacts.table(self._reads[ref.key][name], columns)

    def data(self, ref: Ref, name: str) -> bytes:
        return self._worker.artifacts.data(self._reads[ref.key][name])

    def forward(self, model: Model) -> Callable[..., Array]:
        reference, host = self._reference(model), self._host
        if host is None:
            return self._worker.model(reference)
        return lambda inputs, seeds=None, **arguments: host.forward(reference, inputs, seeds, arguments)

    def load(self, model: Model) -> Any:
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

    def _reference(self, model: Model) -> str:
        """All that a host needs to load the model, and the name under which it keeps it."""
        reads = {ref.key: self._reads[ref.key] for ref in model.parts(Ref)}
        cpu = self.device == "cpu" and self._worker.device != "cpu"
        reference = json.dumps(
            {"model": model.dump(), "reads": reads, "plugins": self._plugins, "cpu": cpu}, sort_keys=True
        )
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

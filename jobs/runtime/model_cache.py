"""What a worker keeps loaded between steps: models, and the plug-in files of campaigns."""

import gc
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from quintain.core.batching import Batcher
from quintain.core.errors import out_of_memory
from quintain.core.files import Code
from quintain.core.session import Session, Usage
from quintain.core.submission import Submission
from quintain.core.usercode.bundle import Bundle

_KEPT_PLUGINS = 16


@dataclass
class _Cached:
    usage: Usage
    submission: str
    """The last that it has served."""

    def serves(self, submission: Submission, session: Session) -> bool:
        if submission.id != self.submission:
            if submission.fresh or not self.usage.is_keyed():
                return False
            for bundle in self.usage.bundles:  # It may read its copy again.
                session.inputs.unpack(bundle.view.snapshot)
            self.submission = submission.id
        return True


@dataclass
class CachedModel(_Cached):
    batcher: Batcher


class ModelCache:
    def __init__(self, capacity: float) -> None:
        """`capacity` is in bytes."""
        self._capacity = capacity
        self._models: OrderedDict[str, CachedModel] = OrderedDict()
        self._plugins: OrderedDict[tuple[str, str], _Cached] = OrderedDict()

    def peek(self, name: str) -> CachedModel | None:
        return self._models.get(name)

    def model(
        self, name: str, submission: Submission, session: Session, load: Callable[[], CachedModel]
    ) -> CachedModel:
        """Loading one evicts the least recently used that no longer fit."""
        if name in self._models and not self._models[name].serves(submission, session):
            del self._models[name]
            gc.collect()
        if name not in self._models:
            try:
                self._models[name] = load()
            except (MemoryError, RuntimeError) as error:
                if not self._models or not out_of_memory(error):
                    raise
                self._models.clear()
            if not self._models:  # Outside the handler, whose traceback holds the half-built model.
                gc.collect()
                self._models[name] = load()
            while len(self._models) > 1 and self._bytes() > self._capacity:
                self._models.popitem(last=False)
                gc.collect()  # A traced module refers to itself.
        self._models.move_to_end(name)
        return self._models[name]

    def _bytes(self) -> int:
        return sum(model.batcher.loaded.nbytes for model in self._models.values())

    def plugin(self, code: Code, submission: Submission, session: Session) -> Bundle:
        name = code.manifest, code.origin
        if name not in self._plugins or not self._plugins[name].serves(submission, session):
            self._plugins[name] = _Cached(Usage([session.run_plugin(code)]), submission.id)
        self._plugins.move_to_end(name)
        while len(self._plugins) > _KEPT_PLUGINS:
            self._plugins.popitem(last=False)
        return self._plugins[name].usage.bundles[0]

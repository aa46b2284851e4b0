"""Quintain: `evaluate`, the client, and the bases that a plug-in subclasses.

Each name is imported on first use, so that `quintain --help` and Ray's workers pay for neither torch nor SQLAlchemy.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quintain.core.campaign import Campaign as Campaign
    from quintain.core.steps import Step as Step
    from quintain.evaluation import evaluate as evaluate
    from quintain.jobs.client import Client as Client
    from quintain.jobs.client import Handle as Handle
    from quintain.result import Evaluation as Evaluation
    from quintain.tasks.blackbox.attack import Attack as Attack
    from quintain.tasks.blackbox.attack import QueryAttack as QueryAttack
    from quintain.tasks.blackbox.attack import ScoreAttack as ScoreAttack
    from quintain.tasks.blackbox.detection import DetectionDefense as DetectionDefense
    from quintain.tasks.images.defense import Defense as Defense
    from quintain.tasks.images.purifiers.purifier import Purifier as Purifier
    from quintain.tasks.retrieval.attack import HashAttack as HashAttack
    from quintain.tasks.retrieval.hasher import Hasher as Hasher
    from quintain.tasks.retrieval.hashers.pairwise import Pairwise as Pairwise
    from quintain.tasks.stego.cnn import Cnn as Cnn
    from quintain.tasks.stego.detector import Detector as Detector
    from quintain.tasks.stego.embedder import Embedder as Embedder
    from quintain.tasks.stego.extractor import Extractor as Extractor
    from quintain.tasks.stego.networks import BagDetector as BagDetector
    from quintain.tasks.text.attacks.greedy import GreedyAttack as GreedyAttack

_MODULES = {
    "Attack": "quintain.tasks.blackbox.attack",
    "BagDetector": "quintain.tasks.stego.networks",
    "Campaign": "quintain.core.campaign",
    "Client": "quintain.jobs.client",
    "Cnn": "quintain.tasks.stego.cnn",
    "Defense": "quintain.tasks.images.defense",
    "DetectionDefense": "quintain.tasks.blackbox.detection",
    "Detector": "quintain.tasks.stego.detector",
    "Embedder": "quintain.tasks.stego.embedder",
    "Evaluation": "quintain.result",
    "Extractor": "quintain.tasks.stego.extractor",
    "GreedyAttack": "quintain.tasks.text.attacks.greedy",
    "Handle": "quintain.jobs.client",
    "HashAttack": "quintain.tasks.retrieval.attack",
    "Hasher": "quintain.tasks.retrieval.hasher",
    "Pairwise": "quintain.tasks.retrieval.hashers.pairwise",
    "Purifier": "quintain.tasks.images.purifiers.purifier",
    "QueryAttack": "quintain.tasks.blackbox.attack",
    "ScoreAttack": "quintain.tasks.blackbox.attack",
    "Step": "quintain.core.steps",
    "evaluate": "quintain.evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'quintain' has no attribute '{name}'")
    collecting = gc.isenabled()
    gc.disable()  # Once torch is loaded, looking for cycles among new modules would take a third of the time.
    try:
        return getattr(importlib.import_module(_MODULES[name]), name)
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return list(_MODULES)

"""Setting detectors' thresholds on clean images that are not attacked."""

import math

import numpy as np
import torch

from quintain.core import seeds
from quintain.core.errors import QuintainError, SettingError
from quintain.core.steps import Array, Context, Needs, Output, Ref
from quintain.tasks.blackbox.detection import DetectionDefense
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.steps.defended import DefendedStep
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.victims.classifier import rows_per_call
from quintain.tasks.nn.devices import to_device

_USUAL_IMAGES = 2000
_ALARMS = 20
"""A rare rate gets enough images to see this many false alarms, if there are so many."""


class Calibrate(DefendedStep, name="blackbox.calibrate"):
    """Returns the victim's `findings`, with the thresholds."""

    def run(self, context: Context) -> Output:
        system, parts = self.system(context, System), []
        size = rows_per_call(math.prod(self.split.frame.shape), context.device)
        for x, _, row_seeds in self.batches(context, size, "calibration"):
            with torch.no_grad():
                parts.append(system.detect(to_device(x, context.device), row_seeds, original=True).cpu().numpy())
        thresholds = [
            _threshold(detector, np.concatenate(parts)[:, place]) if detector.threshold is None else detector.threshold
            for place, detector in enumerate(system.detectors)
        ]
        return {"findings": system.findings.replace(thresholds=thresholds).model_dump_json().encode()}


def _threshold(detector: DetectionDefense, scores: Array) -> float:
    """The conformal quantile: a new clean image scores higher with at most the wanted probability."""
    if not np.isfinite(scores).all():
        raise QuintainError(f"{detector.title} gives a clean image a score that is not finite.")
    return float(np.sort(scores)[_rank(len(scores), detector.false_alarm_rate) - 1])


def _rank(images: int, rate: float) -> int:
    return math.ceil((images + 1) * (1 - rate) - 1e-9)


def calibrated(setting: Setting) -> Ref:
    """The step that holds the `Findings`, with a threshold for each of the defense's detectors."""
    detectors = setting.defense.parts(DetectionDefense)
    if not detectors:
        return setting.check
    rates = [detector.false_alarm_rate for detector in detectors if detector.threshold is None]
    split, rows = _clean_images(setting, min(rates)) if rates else (setting.test, [])
    step = Calibrate(
        network=setting.victim.network,
        check=setting.check,
        defense=setting.defense,
        split=split.only(setting.planner, rows),
        rows=tuple(rows),
        seed=setting.seed,
    )
    needs = Needs(seconds=4 * len(rows) * setting.seconds, resident=True)
    return setting.planner.add(step, f"calibrate {setting.defense.title}", needs)


def _clean_images(setting: Setting, rate: float) -> tuple[Split, list[int]]:
    """The validation images or, without any, the test images that are not attacked. A search has a half for this."""
    data, planner = setting.data, setting.planner
    split = data.split(planner, "validation", setting.victim.frame, None, ()) if data.validation else setting.test
    rows = list(range(len(split.labels(planner))))
    if not data.validation and data.part == "all":
        rows = sorted(set(rows) - set(setting.rows))
    elif not data.validation:
        rows = data.replace(part="validation", limit=None).drawn(data.reader(planner, "test"), setting.seed)
    if _rank(len(rows), rate) > len(rows):
        raise SettingError(
            "data.validation",
            f"needs at least {math.ceil(1 / rate) - 1} clean images to set the threshold of {setting.defense.title}. "
            "Give it, or leave as many test images out with `data.limit`, or give the `threshold`.",
        )
    drawn = seeds.stream(setting.seed, "calibration").permutation(rows)
    return split, sorted(drawn[: max(_USUAL_IMAGES, math.ceil(_ALARMS / rate))].tolist())

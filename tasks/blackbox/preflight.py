"""Checks on a cell that need no model, made at planning."""

import math

from quintain.core.errors import SettingError
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.images.data.classes import beyond_outputs


def preflight(setting: Setting) -> None:
    """Refuse labels, targets and radii that cannot be meant."""
    threat, frame, classes = setting.threat, setting.victim.frame, setting.victim.classes
    labels = setting.test.labels(setting.planner)
    if classes and labels.max() >= len(classes):
        raise SettingError("data.test", beyond_outputs(labels, len(classes)))
    if isinstance(threat.target, int):
        if classes and threat.target >= len(classes):
            raise SettingError("threat.target", f"is class {threat.target}, but the victim has {len(classes)} classes.")
        if (labels[setting.rows] == threat.target).all():
            raise SettingError("threat.target", "is the true label of every image, so there is nothing to attack.")
    pixels = frame.height * frame.width
    if threat.norm == "l2" and threat.eps >= math.sqrt(frame.channels * pixels):
        raise SettingError(
            "threat.eps", f"is for pixels in [0, 1], so {threat.eps:g} allows any image. Try {threat.eps:g}/255."
        )
    if threat.norm == "l0" and threat.eps >= pixels:
        raise SettingError("threat.eps", f"allows all of an image's {pixels} pixels to change.")
    if threat.norm != "l0" and threat.eps < 0.25 / 255:
        setting.planner.note(f"eps {threat.eps:g} is under a quarter of one 8-bit step. Was it divided by 255 twice?")

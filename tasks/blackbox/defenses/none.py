"""The baseline."""

from quintain.tasks.blackbox.defense import Defense


class Undefended(Defense, name="none"):
    """The victim as it is."""

    stage = "model"

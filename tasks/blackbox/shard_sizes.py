"""How many images a shard holds. A batched attack fills each batch from those of them that still stand."""

import math

from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.images.victims.victim import Network, row_seconds

_CHEAP_SECONDS = 0.001
_LARGE_SECONDS = 0.005
_STEP_SECONDS = 0.02
"""The work in one step of a batched search, beside which the step's fixed cost is small."""
_FIRST_SECONDS = 0.002
"""The model's work in one step of a first shard. With more, a small campaign would leave other cores idle."""
_VALUE_SECONDS = 1e-9
_SERVED = 128


def is_large(setting: Setting) -> bool:
    return setting.seconds > _LARGE_SECONDS


def shard_sizes(setting: Setting, attack: Attack) -> tuple[int, int]:
    """The size of the first shards, and the most that later ones grow to."""
    frame = setting.victim.frame
    values = math.prod(frame.shape)
    if any(model.service for model in setting.victim.network.parts(Network)):
        return _SERVED, _SERVED  # Its steps run one at a time, and each ends with few images left to ask about.
    if setting.planner.gpu and attack.batched:
        most = _power_of_two(min(4096, 2**27 // values))
        return max(1, most // 4), most
    if is_large(setting):
        return 4 if attack.edits_locally(setting.threat) else 1, 8  # Recomputing edits locally pays only in a batch.
    small = frame.height * frame.width <= 64**2
    if not attack.batched:
        return 32, 128 if small and setting.seconds < _CHEAP_SECONDS else 32
    model = max(1e-9, setting.seconds - row_seconds(0, frame))
    row = model + values * _VALUE_SECONDS
    first = max(32, _power_of_two(min(1024, _STEP_SECONDS / row, _FIRST_SECONDS / model)))
    return first, max(first, _power_of_two(min(256, 10 * _STEP_SECONDS / row)) if small else 0)


def _power_of_two(limit: float) -> int:
    return 1 << max(0, int(limit).bit_length() - 1)

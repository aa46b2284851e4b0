"""The control for defenses that change scores."""

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.defense import Defense, TensorScorer
from quintain.tasks.nn.devices import to_device

_LEAD = 1e-6
"""So small that a substitute which learns from the probabilities does not find the label in them."""


class ScoreBlind(Defense, name="score-blind"):
    """A control: the victim's label, with almost equal scores that tell nothing else.

    Whatever an attack achieves against it, it achieves without the scores, so hiding them cannot take that away.
    """

    stage = "output"

    random: bool = True
    """Draw the scores anew for each query, so that a search wanders. Constant ones leave most searches standing."""

    @property
    def keeps_labels(self) -> bool:
        return True

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        def defended(x: Tensor, row_seeds: Array) -> Tensor:
            top, label = (logits := victim(x, row_seeds)).max(1, keepdim=True)
            drawn = seeds.uniform(seeds.mix(row_seeds[:, None], np.arange(logits.shape[1], dtype=np.uint64)))
            shown = to_device(drawn * self.random, x.device)
            shown.scatter_add_(1, label, torch.ones_like(shown[:, :1]))
            return (_LEAD * shown).masked_fill_(top.isnan(), torch.nan)  # A victim that fails still shows so.

        return defended

    def adapt(self, attack: Attack) -> Attack:
        return attack.replace(answers="label") if "answers" in type(attack).model_fields else attack

    def countered_by(self, attack: Attack) -> bool:
        return attack.access in ("label", "gradients")

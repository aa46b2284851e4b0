"""A third-party attack in one file. `campaign.yaml` beside it loads it with `plugins: [sign_hunter.py]`."""

import numpy as np
from pydantic import Field

from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.sample import Sample


class SignHunter(ScoreAttack, name="sign-hunter"):
    """Flips ever smaller blocks of the perturbation's signs, and keeps each flip that lowers the loss.

    Al-Dujaili and O'Reilly, "Sign bits are all you need for black-box attacks", ICLR 2020. It stays around the
    clean image, where the paper's attack may move its centre after a full pass.
    """

    smallest: int = Field(1, ge=1)
    """The fewest values in a block. After those, it starts again from the whole image."""

    def search(self, sample: Sample) -> Search:
        image = sample.image

        def corner(signs: np.ndarray) -> np.ndarray:
            return np.clip(image + sample.threat.eps * signs.reshape(image.shape), 0, 1)[None]

        signs, size = np.ones(image.size, np.float32), image.size
        lowest = (yield corner(signs)).loss[0]
        while True:
            for start in range(0, image.size, size):
                flipped = signs.copy()
                flipped[start : start + size] *= -1
                loss = (yield corner(flipped)).loss[0]
                if loss < lowest:
                    signs, lowest = flipped, loss
            size = image.size if size <= self.smallest else -(-size // 2)

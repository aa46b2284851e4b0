"""The `suspects` section of a stego campaign."""

from collections import Counter

from pydantic import Field

from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher, Photos
from quintain.core.spec import Number, Spec
from quintain.tasks.images.data.unlabelled import FolderSource, images_under
from quintain.tasks.stego.detector import MOST_IMAGES

FEWEST_USERS = 2


class Suspects(Spec):
    folder: Photos
    """It holds a folder of images for each user."""
    detector: str | None = None
    """The label of one of `detectors`; by default the first."""
    named: int = Field(3, ge=1, le=100)
    """How many of each user's images to name."""
    false_alarms: Number = Field(0.05, ge=0.001, le=0.5)
    """The most often that a folder of innocent users may have anyone called suspect."""

    def source(self, fetcher: Fetcher) -> FolderSource:
        source = images_under(self.folder.folder(fetcher))
        if loose := [name for name in source.names if "/" not in name]:
            raise QuintainError(f"The image {loose[0]} is in no user's folder. Give each user a folder of their own.")
        users = Counter(map(user_of, source.names))
        if len(users) < FEWEST_USERS:
            raise QuintainError(f"A ranking needs the folders of at least two users, but there are {len(users)}.")
        user, most = users.most_common(1)[0]
        if most > MOST_IMAGES:
            raise QuintainError(f"'{user}' has {most:,} images, and a user may have at most {MOST_IMAGES:,}.")
        return source


def user_of(name: str) -> str:
    return name.partition("/")[0]

import pytest

from quintain.core.files import Shipment
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning.shipping import InputCache, ship
from quintain.tasks.images.data.section import ImageData


class Desk:
    """A planner that ships files for real, so that readers see only what a worker would."""

    def __init__(self, folder, store):
        self.folder, self.notes = folder, []
        self.artifacts = Artifacts(str(store / "artifacts"))
        self.fetch = InputCache(self.artifacts, store / "inputs").fetch
        self.note = self.notes.append

    def data(self, test, **keys):
        shipment = Shipment({})
        ImageData.model_validate({"test": test, **keys}, context=shipment)
        stored = {request: ship(request, self.folder, self.artifacts) for request in shipment.wanted}
        return ImageData.model_validate({"test": test, **keys}, context=Shipment(stored))

    def load(self, test, victim=None, outputs=None, **keys):
        """The test images and labels, as a victim with these class names or this many outputs would get them."""
        data = self.data(test, **keys)
        classes = data.classes_of(self, victim, lambda: outputs) if victim or outputs else None
        return data.split(self, "test", data.frame(self, "test"), classes).load(self, data.rows(self, 0))


@pytest.fixture
def desk(tmp_path, tmp_path_factory):
    return Desk(tmp_path, tmp_path_factory.mktemp("store"))

import pytest
from pydantic import TypeAdapter

from quintain.core.files import Files, Shipment
from quintain.core.plan import WantedImages
from quintain.core.session import Session
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.pack_index import PackIndex
from quintain.jobs.planning.shipping import ship, ship_images
from quintain.tasks.images.data.section import ImageData


class Desk:
    """A planner that ships files for real, so that readers see only what a worker would."""

    def __init__(self, folder, store):
        self.base, self.notes, self.seed = folder, [], 0
        self.inputs = InputCache(Artifacts(str(store / "artifacts")), store)
        self.fetch, self.folder = self.inputs.fetch, self.inputs.folder
        self.note = self.notes.append

    def parse(self, kind, value):
        """A spec whose files are shipped."""
        validate, shipment = TypeAdapter(kind).validate_python, Shipment({})
        validate(value, context=shipment)
        stored = {request: ship(request, self.base, self.inputs) for request in shipment.wanted}
        for files in [Files(**each) for each in stored.values() if "packed" in each]:
            rows = range(len(PackIndex.load(files.packed, self.inputs.artifacts).names))
            ship_images([WantedImages(files=files, rows=rows)], stored, self.inputs)
        return validate(value, context=Shipment(stored))

    def data(self, test, **keys):
        return self.parse(ImageData, {"test": test, **keys})

    def load(self, test, victim=None, outputs=None, **keys):
        """The test images and labels, as a victim with these class names or this many outputs would get them."""
        data = self.data(test, **keys)
        classes = data.classes_of(self, victim, lambda: outputs) if victim or outputs else None
        return data.split(self, "test", data.frame(self, "test"), classes).load(self, data.rows(self, 0))


@pytest.fixture
def desk(tmp_path, tmp_path_factory):
    desk = Desk(tmp_path, tmp_path_factory.mktemp("store"))
    with Session(desk.inputs, submitters_variables=True).entered():
        yield desk

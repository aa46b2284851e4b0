import pytest
from pydantic import ValidationError

from quintain.core import registry
from quintain.core.keys import key_of
from quintain.core.spec import Method, Spec


@pytest.fixture
def shapes(monkeypatch):
    """A spec with a field typed as a registered method, that method, and a subclass of it."""
    monkeypatch.setitem(registry._methods, "shape", {})

    class Shape(Method):
        kind = "shape"

    class Circle(Shape, name="circle"): ...

    class Box(Shape, name="box"):
        side: int = 1

    class Crate(Box, name="crate"):
        slats: int = 3

    class Shelf(Spec):
        top: Box
        rest: tuple[Box | None, ...] = ()

    return Shelf, Box, Crate


def test_a_field_typed_as_a_registered_method_keeps_a_subclass(shapes):
    shelf, box, crate = shapes
    full = shelf(top=crate(slats=5), rest=(box(side=2), None, crate()))
    assert shelf(**full.dump()) == full
    assert key_of(full) != key_of(full.replace(top=crate(slats=6)))


def test_a_method_of_another_branch_is_refused(shapes):
    with pytest.raises(ValidationError, match=r"the shape 'circle' does not fit here\. Choose from: box, crate"):
        shapes[0](top="circle")

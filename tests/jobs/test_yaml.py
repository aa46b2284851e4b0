import pytest

from quintain.core.errors import QuintainError
from quintain.jobs.planning.document import read_yaml

TEXT = "name: it's mine # note\nthreat: {eps: 0.1, budget: 5 }\nattacks:\n  - name: square\n    label: b \n"


@pytest.mark.parametrize("space", ["\u00a0", "\u3000", "\u202f"])
def test_other_spaces_between_keys_and_values_are_spaces(space):
    assert read_yaml(TEXT.replace(" ", space).replace(f"s{space}m", "s m"), "a") == read_yaml(TEXT, "a")
    assert read_yaml(f"a: 1{space}PM.png\nb: 'x:{space}y'", "a") == {"a": f"1{space}PM.png", "b": f"x:{space}y"}


def test_a_character_that_looks_like_yamls_is_named():
    with pytest.raises(QuintainError, match=r"Line 1 has the character '：' \(fullwidth colon\)"):
        read_yaml("family：blackbox\ndata: {}", "a")

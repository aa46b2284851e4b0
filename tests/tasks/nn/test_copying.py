import pytest
import torch

from quintain.tasks.nn.copying import write_rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 40])
def test_runs_are_written_in_place_and_the_change_shows_in_the_version(length, dtype):
    x, values = torch.zeros(200, dtype=dtype), torch.arange(1, 2 * length + 1).view(2, length).to(dtype)
    expected = x.clone()
    expected[101 : 101 + length], expected[3 : 3 + length] = values
    write_rows(x.unfold(0, length, 1), torch.tensor([101, 3]), values)
    assert torch.equal(x, expected) and x._version > 0

import pytest

from quintain.core.errors import QuintainError

WRAPPED = """
import collections, types
Named = collections.namedtuple("Named", "features scores")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = plain()

    def forward(self, x):
        z, features = self.inner(x), x.flatten(1)
        return {}

build = Model
"""


def correct(evaluate, **keys):
    rows, _ = evaluate(threat={"eps": 0.04, "budget": 3}, **keys)
    assert "error" not in {row["outcome"] for row in rows}
    return [(row["clean_correct"], row["outcome"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        "z, features",
        "features, z",
        "[features[:, :4], x, z]",
        "z, z.flip(1), z.argmax(1), z.sum()",
        "{'embedding': features, 'out': {'main': z}}",
        "Named(features, z)",
        "types.SimpleNamespace(hidden=z.flip(1), logits=z)",
        "z[:, :, None, None]",
        "z.squeeze()",
    ],
)
def test_outputs_as_models_give_them(evaluate, victim, answer):
    assert correct(evaluate, victims=[victim(WRAPPED.format(answer))]) == correct(evaluate)


def test_the_output_can_be_named(evaluate, victim, client, campaign):
    source = WRAPPED.format("z, z.roll(1, 1)")
    assert sum(right for right, _ in correct(evaluate, victims=[victim(source, output_key=1)])) < 10
    with pytest.raises(QuintainError, match="no scores under '2'"):
        client.plan(campaign(victims=[victim(source, output_key=2)]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "made", ["torch.jit._script.script(plain())", "torch.jit._trace.trace(plain(), torch.rand(2, 3, 8, 8))"]
)
def test_a_torchscript_model(evaluate, victim, made):
    scripted = victim(f"build = lambda: {made}")
    for attacks in (["square"], ["pgd"]):
        assert correct(evaluate, victims=[scripted], attacks=attacks) == correct(evaluate, attacks=attacks)

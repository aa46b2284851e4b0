from pathlib import Path

import pytest
from rapidfuzz.distance import Levenshtein
from ruamel.yaml import YAML

from quintain.core.errors import QuintainError
from quintain.tasks.text.edits import apply, load_edits
from quintain.tasks.text.models.pretrained import Pretrained

pytestmark = pytest.mark.slow

SMALL = {"pairs": 60, "training": {"updates": 40, "width": 16, "layers": 1, "batch": 8}, "draws": 3, "steps": 4}
DIFFUSION = [{"name": "diffuadv", **SMALL}, {"name": "diffuseq", **SMALL}]
SEARCHES = ["whd", "pgas", "cwc", "cwa", "ga", "random-substitution", "greedy-gradient"]

CHEAT = """
from quintain.tasks.text.attack import Attack, QueryAttack

class Cheat(Attack, name="cheat"):
    def craft(self, meter, context):
        return {owner: ((0, len(each.text), "差" if each.document.gold == {(1,)} else "好"),)
                for owner, each in enumerate(meter.samples)}

class Greedy(QueryAttack, name="endless"):
    def search(self, sample, budget):
        while True:
            yield [()] * 3
"""


def broken(rows):
    return [row for row in rows if row["outcome"] == "success"]


@pytest.mark.parametrize("task", ["sentiment", "causal", "emotion-cause"])
def test_every_attack_keeps_to_the_rule_and_the_budget(attack, task):
    rows, found = attack(task=task, attacks=[*SEARCHES, *DIFFUSION, "none"], threat={"budget": 60})
    assert found["none", "none", "robust_accuracy"] == found["none", "none", "clean_accuracy"] > 0.7
    assert found["none", "none", "success_rate"] == 0 and found["diffuadv", "none", "success_rate"] > 0.3
    everything = [row for own in rows.values() for row in own]
    assert max(row["queries"] for row in everything) == 60 and not any(row["error"] for row in everything)
    assert not any(row["rejected"] for row in everything)
    for row in broken(everything):
        assert apply(row["text"], load_edits(row["edits"])) == row["adversarial"]
        assert 0 < Levenshtein.distance(row["text"], row["adversarial"]) <= max(1, 0.15 * len(row["text"]))
        assert row["prediction"] != row["adversarial_gold"] and row["clean_prediction"] == row["gold"]
        assert row["text"].count("\n") == row["adversarial"].count("\n")
    worst = len({row["sample"] for row in broken(everything)}) / sum(row["clean_correct"] for row in rows["none"])
    assert found["worst-case", "none", "success_rate"] == pytest.approx(worst)
    if task != "sentiment":
        clean = found["diffuadv", "none", "clean_f1"]
        assert found["none", "none", "robust_f1"] == clean > found["diffuadv", "none", "robust_f1"]


def test_edited_texts_are_less_fluent(attack, own_model):
    _, found = attack(victims=[own_model()], data={"limit": 40})
    assert found["whd", "none", "perplexity_ratio"] > 1 and found["whd", "none", "likelihood_gap"] > 0
    assert ("whd", "none", "success_rate_without_unk") not in found


def test_texts_that_an_attack_cannot_edit_are_refused(client, text_campaign, own_model, tmp_path):
    rows = "".join(f"room {row} was {('bad', 'good')[row % 2]},{row % 2}\n" for row in range(40))
    (tmp_path / "english.csv").write_text("text,label\n" + rows)
    keys = {"victims": [own_model()], "data": {"path": str(tmp_path / "english.csv")}, "lexicon": {}}
    for name in SEARCHES[:-1]:
        with pytest.raises(QuintainError, match=f"{name} edits only Chinese, and 8 of the 8 texts hold none"):
            client.plan(text_campaign(attacks=[name], **keys))
    assert client.plan(text_campaign(attacks=["none"], **keys))["cells"]


def test_unguided_sampling_runs_on_a_victim_without_gradients(attack, own_model):
    rows = attack(victims=[own_model()], attacks=[{**DIFFUSION[0], "guidance": 0}])[0]["diffuadv"]
    assert broken(rows) and not any(row["gradient_calls"] for row in rows)


def test_edits_that_become_unk_are_told_apart(attack, own_model):
    knows = """
class Model:
    __call__ = staticmethod(build())
    def knows(self, characters):
        return all(character < "\\uf900" for character in characters)
build = Model
"""
    _, found = attack(victims=[own_model(knows)], attacks=["whd", "pgas"], data={"limit": 40})
    assert found["pgas", "none", "success_rate"] > found["pgas", "none", "success_rate_without_unk"] == 0
    assert found["whd", "none", "success_rate"] == found["whd", "none", "success_rate_without_unk"] > 0


def test_normalising_undoes_pgas(attack, own_model):
    _, found = attack(victims=[own_model()], attacks=["pgas"], defenses=["none", "normalise"], data={"limit": 40})
    assert found["pgas", "none", "success_rate"] > found["pgas", "normalise", "success_rate"] == 0
    assert found["pgas", "normalise", "clean_accuracy"] == 1


def test_adversarial_training_learns_the_adversarial_texts(attack, texts):
    """The attack is crafted on the undefended victim's training texts, so it makes the very texts that were learnt."""
    data = {"path": None, "train": str(texts / "sentiment.csv"), "test": str(texts / "sentiment.csv"), "limit": 60}
    defense = {"name": "adv-train", "attacks": "greedy-gradient", "pairs": 240}
    transfer = {"name": "greedy-gradient", "surrogate": {"name": "char-cnn", "layers": 1, "epochs": 8}}
    _, found = attack(defenses=["none", defense], attacks=[transfer], data=data)
    assert (
        found["greedy-gradient", "none", "success_rate"]
        > 0.5
        > 0.1
        > found["greedy-gradient", "adv-train", "success_rate"]
    )


def test_the_judge_and_the_meter_trust_no_attack(attack, own_model, tmp_path):
    (tmp_path / "cheat.py").write_text(CHEAT, "utf-8")
    keys = {"plugins": [str(tmp_path / "cheat.py")], "victims": [own_model()], "threat": {"budget": 7}}
    rows, found = attack(attacks=["cheat", "endless"], **keys)
    assert found["cheat", "none", "success_rate"] == 0 and all(row["rejected"] for row in rows["cheat"])
    assert {row["queries"] for row in rows["endless"]} == {7}


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_the_smallest_budgets_hold(attack, budget):
    teacher = {**DIFFUSION[0], "teachers": "random-substitution"}
    rows, _ = attack(attacks=[*SEARCHES, teacher], threat={"budget": budget}, data={"limit": 4})
    assert all(row["queries"] <= budget and not row["error"] for own in rows.values() for row in own)


@pytest.mark.parametrize("fault", ["float('nan')", "1 / 0"])
def test_a_fault_is_an_error_of_its_own_sample(attack, own_model, fault):
    answer = f"[0, {fault} if '早' in t and '餐' not in t else score(t)]"
    rows, _ = attack(
        victims=[own_model(f"build = lambda: lambda texts: [{answer} for t in texts]")], data={"limit": 40}
    )
    failed = [row for row in rows["whd"] if row["outcome"] == "error"]
    assert failed and all("早餐" in row["text"] and "model" in row["error"] for row in failed)
    plain = attack(victims=[own_model()], data={"limit": 40})[0]["whd"]
    assert [row for row in plain if "早餐" not in row["text"]] == [r for r in rows["whd"] if "早餐" not in r["text"]]


@pytest.mark.parametrize(
    "output", ["[score(t)]", "1 / (1 + np.exp(-score(t)))", "1 / (1 + np.exp([score(t), -score(t)]))"]
)
def test_one_logit_or_probabilities_give_the_same_rows(attack, own_model, output):
    other = own_model(f"\ndef build():\n    return lambda texts: [{output} for t in texts]")
    assert attack(victims=[other])[0] == attack(victims=[own_model()])[0]


def test_rows_do_not_depend_on_the_shards(attack, own_model):
    keys = {"victims": [own_model()], "attacks": ["ga", "random-substitution"], "threat": {"budget": 30}}
    assert attack(shard=5, **keys)[0] == attack(**keys)[0]


def test_a_surrogate_makes_a_transfer_attack(client, text_campaign, own_model):
    surrogate = text_campaign()["victims"][0]
    document = text_campaign(victims=[own_model()], attacks=[{"name": "greedy-gradient", "surrogate": surrogate}])
    results = client.run(document).results().to_pylist()
    assert {row["knowledge"] for row in results} == {"transfer"}
    assert 0 < next(row["value"] for row in results if row["metric"] == "success_rate") < 1


def test_a_larger_limit_only_adds_shards(client, text_campaign):
    client.run(text_campaign(shard=4, data={"limit": 8}))

    def new_steps(**data):
        plan = client.plan(text_campaign(shard=4, data=data))
        return plan["steps"] - plan["cached_steps"]

    assert (new_steps(limit=12), new_steps(limit=8, part="validation")) == (2, 3)  # Shards, and the summary.


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("", {"attacks": ["diffuadv"]}, r"attacks\[0\].*needs gradients.*surrogate"),
        ("", {"defenses": ["adv-train"]}, r"defenses\[0\].*not trained here"),
        ("build = lambda: lambda texts: np.random.rand(len(texts), 2)", {}, "must not be random"),
        ("build = lambda: lambda texts: np.zeros((len(texts), 3))", {}, r"victims\[0\].*needs 1 × 2"),
        ("", {"data": {"text": "review"}}, "data: .*no header"),
        ("", {"data": {"split": [1, 0, 0]}}, "no texts to attack"),
    ],
    ids=range(6),
)
def test_what_cannot_run_is_refused_at_planning(client, text_campaign, own_model, source, keys, message):
    with pytest.raises(QuintainError, match=message):
        client.plan(text_campaign(victims=[own_model(source)], **keys))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("examples/diffuadv/*/*.yaml")), ids=lambda p: p.parent.name + p.stem
)
def test_the_examples_plan(client, text_campaign, path, monkeypatch):
    monkeypatch.setattr(Pretrained, "pinned", lambda self: self)
    monkeypatch.setattr(Pretrained, "read", lambda self, loader, fetcher: None)
    document = YAML(typ="safe").load(path)
    ours = text_campaign(document["task"])
    plan = client.plan({**document, "data": ours["data"], "lexicon": ours["lexicon"]})
    assert "diffuadv" in {cell["attack"] for cell in plan["cells"]}


@pytest.mark.parametrize("answer", ["(scores, scores[:, :1])", "{'logits': scores}", "Output(logits=scores)"])
def test_a_models_scores_are_found_among_its_outputs(attack, own_model, answer):
    source = f"""
from types import SimpleNamespace as Output

def build():
    def model(texts):
        scores = np.array([[0, score(text)] for text in texts])
        return {answer}
    return model
"""
    assert attack(victims=[own_model(source)])[0] == attack(victims=[own_model()])[0]

"""Hugging Face models from folders, with tiny random weights."""

import numpy as np
import pytest
import torch

from quintain.core.errors import QuintainError
from quintain.tasks.text.candidates import blend_of, candidate_codes
from quintain.tasks.text.edits import codes_of, load_edits
from quintain.tasks.text.models.embeddings import WIDTH, Embed, character_vectors
from quintain.tasks.text.models.language import CausalModel, MaskedModel, SentenceModel
from quintain.tasks.text.models.pretrained import Pretrained
from quintain.tasks.text.tasks import TASKS
from quintain.tasks.text.victims import extractor
from quintain.tasks.text.victims.huggingface import TokenReader

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def models(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("models")
    others = "号方件子天山水火木金土日月" + "钢材煤炭原油玉米猪肉泥价格涨导致成本增加他非常激动"
    characters = sorted({*(texts / "sentiment.csv").read_text("utf-8"), *others} - set("\n"))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)})
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    for name, kind, options in [
        ("masked", transformers.BertForMaskedLM, {}),
        ("causal", transformers.BertLMHeadModel, {"is_decoder": True}),
        ("classifier", transformers.BertForSequenceClassification, {"id2label": {0: "Good", 1: "Bad"}}),
    ]:
        model = kind(transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.2, **sizes, **options))
        if name == "causal":  # Every logit is zero.
            model.get_input_embeddings().weight.data.zero_()
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder, tokenizer


@pytest.mark.slow
def test_bert_attack_on_a_fine_tuned_bert(attack, models):
    folder, tokenizer = models
    masked = {"path": str(folder / "masked")}
    victim = {"name": "bert", "model": masked, "epochs": 15, "rate": 0.003}
    attacks = [{"name": "bert-attack", "model": masked, "candidates": 20}, "greedy-gradient"]
    rows, found = attack(victims=[victim], attacks=attacks, threat={"similarity": 0.8, "budget": 150}, shard=12)
    assert found["bert-attack", "none", "clean_accuracy"] > 0.8 and found["greedy-gradient", "none", "success_rate"] > 0
    model = transformers.BertForMaskedLM.from_pretrained(folder / "masked")
    broken = [row for row in rows["bert-attack"] if row["edits"]]
    assert broken
    for row in broken:
        top = model(**tokenizer(row["text"], return_tensors="pt")).logits[0, 1:].topk(20).indices
        assert all(tokenizer.convert_tokens_to_ids(new) in top[at] for at, _, new in load_edits(row["edits"]))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "layers"), [("causal", None), ("emotion-cause", 0)])
def test_bert_learns_to_extract_and_gives_gradients(attack, models, task, layers):
    victim = {"name": "bert", "model": {"path": str(models[0] / "masked")}, "tuned_layers": layers, "epochs": 8}
    rows, found = attack(task=task, victims=[{**victim, "head_rate": 0.01}], attacks=["greedy-gradient"])
    assert found["greedy-gradient", "none", "clean_accuracy"] > 0.7
    assert {row["zero_gradient"] for row in rows["greedy-gradient"] if row["clean_correct"]} == {False}


def extractor_of(models, task, length=64):
    torch.manual_seed(0)
    encoder = transformers.BertModel.from_pretrained(models[0] / "masked").requires_grad_(False)
    return extractor.Extractor(encoder, models[1], length, task).eval().requires_grad_(False)


@pytest.mark.parametrize("task", ["causal", "emotion-cause"])
@pytest.mark.parametrize("length", [64, 6])
def test_an_extractor_answers_for_every_character_whatever_the_batch(sandbox, models, task, length):
    """At 6 tokens the text is read in pieces. Latin letters, blanks and digits are no tokens of their own to BERT."""
    reader, text, edited = extractor_of(models, task, length), "Wifi 101\n房间很好", "Wifi 101\n方间很号"
    alone, codes = reader([edited]), candidate_codes(sandbox.sample(text))
    assert len(alone) == TASKS[task].choices(text) and not torch.allclose(alone, reader([text]), atol=1e-4)
    assert torch.allclose(alone, reader([edited, "早餐\n很差" * 9])[: len(alone)], atol=1e-5)
    slots = (codes == codes_of(edited)[:, None]).argmax(axis=1)
    assert torch.allclose(alone, reader([text], [blend_of(codes, slots)]), atol=1e-5)
    assert reader.knows("方") and not reader.knows("方鑫")


@pytest.mark.parametrize(("room", "passes"), [(2**20, 0), (100, 1)])
def test_a_frozen_encoder_reads_the_training_texts_once_if_there_is_room(models, monkeypatch, room, passes):
    monkeypatch.setattr(extractor, "_MOST_KEPT_BYTES", room)
    reader, texts, calls = extractor_of(models, "causal"), ["房间很好", "早餐很差，朋友也来了"], []
    expected = reader(texts)
    reader.precompute(texts, lambda: None)
    reader.model.register_forward_hook(lambda *_: calls.append(1))
    assert torch.allclose(reader(texts), expected, atol=1e-5) and len(calls) == passes


def test_a_classifiers_own_names_for_its_classes_are_matched(attack, models, texts, tmp_path):
    folder, tokenizer = models
    named = (texts / "sentiment.csv").read_text("utf-8").replace(",1\n", ",good\n").replace(",0\n", ",bad\n")
    (tmp_path / "named.csv").write_text(named, "utf-8")
    victims = [{"name": "huggingface", "path": str(folder / "classifier")}]
    rows, _ = attack(victims=victims, attacks=["none"], data={"path": str(tmp_path / "named.csv")})
    model = transformers.BertForSequenceClassification.from_pretrained(folder / "classifier")
    for row in rows["none"]:  # The data's classes are (bad, good), and the model's the other way round.
        assert (
            row["clean_prediction"] == f"[[{1 - model(**tokenizer(row['text'], return_tensors='pt')).logits.argmax()}]]"
        )


def test_a_model_without_a_trained_head_is_refused(client, text_campaign, models):
    handle = client.run(text_campaign(victims=[{"name": "huggingface", "path": str(models[0] / "masked")}]))
    assert "no trained classifier" in client.cells(handle.id)[0]["error"]


def test_a_whole_blend_reads_as_its_string(sandbox, models):
    folder, tokenizer = models
    model = transformers.BertForSequenceClassification.from_pretrained(folder / "classifier")
    reader, codes = TokenReader(model, tokenizer, 64), candidate_codes(sandbox.sample("Wifi房间很好"))
    slots = (codes == codes_of("Wifi方间很号")[:, None]).argmax(axis=1)
    assert torch.allclose(reader(["Wifi房间很好"], [blend_of(codes, slots)]), reader(["Wifi方间很号"]), atol=1e-5)
    assert reader.knows("方") and not reader.knows("鑫")


def test_a_uniform_model_has_its_vocabularys_size_as_perplexity(sandbox, models):
    model = sandbox.load(CausalModel(model=Pretrained(path=sandbox.ship(models[0] / "causal"))))
    known, unknown = model(np.array(["房间很好", "房间很鑫"], object))
    assert np.exp(-known / 4) == pytest.approx(len(models[1]), rel=1e-4) and unknown < known


def test_a_batch_of_texts_is_answered_as_each_alone(sandbox, models):
    texts = np.array(["房间很好", "早餐很差，朋友也来了" * 8, "好"], object)
    causal, masked = (Pretrained(path=sandbox.ship(models[0] / name)) for name in ("causal", "masked"))
    for spec in (CausalModel(model=causal), SentenceModel(model=masked), MaskedModel(model=masked, top=5)):
        model = sandbox.load(spec)
        for together, text in zip(model(texts), texts, strict=True):
            (alone,) = model(np.array([text], object))
            if isinstance(alone, dict):
                together, alone = ({(at, c): p for at in x for c, p in x[at].items()} for x in (together, alone))
            assert together == pytest.approx(alone, rel=1e-4, abs=1e-5)


def test_the_sentence_encoder_can_reject_an_example(attack, models, own_model):
    def success(cosine):
        threat = {"encoder": {"path": str(models[0] / "masked")}, "cosine": cosine}
        return attack(victims=[own_model()], threat=threat)[1]["whd", "none", "success_rate"]

    assert success(0) > success(0.999999) == 0


def test_embeddings_come_from_the_model_or_from_a_seed(sandbox, models):
    ref = sandbox.add(Embed(model=Pretrained(path=sandbox.ship(models[0] / "masked"))), "embed")
    ours, seeded = (character_vectors(sandbox, each)(codes_of("房鑫")) for each in (ref, None))
    assert ours.norm(dim=1).tolist() == pytest.approx([WIDTH**0.5] * 2)
    assert ours[1].equal(seeded[1]) and not ours[0].equal(seeded[0])
    with pytest.raises(QuintainError, match="Cannot load"):
        Pretrained(path=sandbox.ship(models[0])).read("AutoConfig", sandbox)

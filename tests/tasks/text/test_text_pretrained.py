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
from quintain.tasks.text.victims.huggingface import TokenReader

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def models(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("models")
    characters = sorted({*(texts / "sentiment.csv").read_text("utf-8"), *"号方件子天山水火木金土日月"} - set("\n"))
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

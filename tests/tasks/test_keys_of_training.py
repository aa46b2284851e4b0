"""Code that speeds up inference is in the keys of the steps that it can change, and in no key of training."""

import pytest
from PIL import Image

from quintain.core import keys, registry
from quintain.core.steps import Step


@pytest.fixture
def planned(client, monkeypatch):
    """A campaign's keys by title, before and after an edit to the packing code, on which the rest of it builds."""

    def plan(campaign):
        found, key_of, read = [{}, {}], keys.key_of, keys._read_module
        for run, edit in zip(found, ("", "edited"), strict=True):

            def recorded(spec, run=run):
                if isinstance(spec, Step):
                    run.setdefault(spec.name, set()).add(key_of(spec))
                return key_of(spec)

            def edited(name, edit=edit):
                text, imports = read(name)
                return text + edit * name.endswith("accelerate.packing"), imports

            monkeypatch.setattr("quintain.jobs.planning.planner.key_of", recorded)
            monkeypatch.setattr(keys, "_read_module", edited)
            keys._code_digest.cache_clear()
            client.plan(campaign)
        keys._code_digest.cache_clear()
        return {name: "kept" if found[0][name] == found[1][name] else "changed" for name in found[0]}

    registry.load_plugins()
    return plan


def test_image_victims(planned, campaign):
    found = planned(campaign(victims=["small-cnn"]))
    assert (found["train"], found["blackbox.shard"]) == ("kept", "changed")


def test_hash_models(planned, campaign):
    keys = {"family": "retrieval", "threat": {"eps": 0.1}, "attacks": ["none"]}
    found = planned(campaign(victims=[{"name": "dpsh", "backbone": "small-cnn"}], **keys))
    assert (found["train"], found["retrieval.train"], found["retrieval.encode"]) == ("kept", "kept", "changed")


def test_text_victims(planned, tmp_path):
    rows = [f"这个{'好坏'[row % 2]}东西{row},{row % 2}" for row in range(60)]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]), "utf-8")
    data = {"path": str(tmp_path / "reviews.csv"), "text": "text", "label": "label"}
    keys = {"task": "sentiment", "embeddings": None, "victims": ["char-cnn"], "attacks": ["whd"]}
    found = planned({"family": "text", "data": data, **keys})
    assert (found["text.train"], found["text.shard"]) == ("kept", "changed")


def test_stego_detectors_and_their_learnt_features(planned, tmp_path):
    for number in range(160):
        Image.new("L", (64, 64), number).save(tmp_path / f"{number}.png")
    keys = {"features": "xunet", "detectors": ["milgcn"], "trials": {"count": 4, "users": 4, "images": 8}}
    found = planned({"family": "stego", "data": {"covers": str(tmp_path)}, **keys})
    assert (found["stego.train-extractor"], found["stego.train-detector"]) == ("kept", "kept")
    assert found["stego.trials"] == "changed"

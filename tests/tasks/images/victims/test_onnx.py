"""An ONNX file gives the rows of the torch model that it holds, however it takes images and answers."""

import numpy as np
import onnx
import pytest
from manual_jobs import jobs_on
from onnx import helper, numpy_helper
from served_model import WEIGHT, in_torch

from quintain.core.errors import QuintainError

TEMPLATES = WEIGHT.reshape(4, 3, 8, 8)
FLOAT, INT64, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.UINT8
node = helper.make_node
SOFTMAX = node("Softmax", ["logits"], ["softmax:0"])
LABEL = node("ArgMax", ["logits"], ["label"], axis=1, keepdims=0)
TOP = node("TopK", ["softmax:0", "two"], ["values", "indices"])


def write(path, shape=("N", 3, 8, 8), more=(), outputs=None, kind=FLOAT, rows=-1, **saving):
    weight = (TEMPLATES.transpose(0, 2, 3, 1) if shape[-1] == 3 else TEMPLATES).reshape(4, -1)
    scale = np.float32(255 if kind == UINT8 else 1)
    tensors = {"w": weight / scale, "b": -0.5 * weight.sum(1), "flat": np.array([rows, 192]), "two": np.array([2])}
    nodes = [
        node("Cast", ["x"], ["pixels"], to=FLOAT),
        node("Reshape", ["pixels", "flat"], ["row"]),
        node("Gemm", ["row", "w", "b"], ["logits"], transB=1),
        *more,
    ]
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in (outputs or {"logits": FLOAT}).items()],
        [numpy_helper.from_array(values, name) for name, values in tensors.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path, **saving)
    return {"name": "onnx", "path": str(path)}


def outcomes(evaluate, toy, **keys):
    keys = {"threat": {"eps": 0.04, "budget": 50}, **keys}
    rows, _ = evaluate(data={"test": str(toy / "test.parquet"), "limit": 20}, **{"victims": [in_torch()], **keys})
    return [(row["outcome"], row["queries"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"shape": (1, 3, 8, 8)},
        {"shape": (7, 8, 8, 3)},
        {"shape": (3, 8, 8)},
        {"shape": ("N", 192)},
        {"shape": ("N", 3, "height", "width"), "rows": 1},
        {"more": [SOFTMAX, LABEL], "outputs": {"label": INT64, "softmax:0": FLOAT}},
        {"outputs": {"row": FLOAT, "logits": FLOAT}},
        {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100},
    ],
    ids=["free", "one", "nhwc", "unbatched", "flat", "secretly-one", "probabilities", "features", "external"],
)
def test_scores_give_the_rows_of_the_torch_model(evaluate, toy, tmp_path, form):
    expected = outcomes(evaluate, toy)
    assert {"success", "failure"} <= {outcome for outcome, _ in expected}
    assert outcomes(evaluate, toy, victims=[write(tmp_path / "m.onnx", **form)]) == expected


def test_labels_allow_the_attacks_that_need_no_more(evaluate, toy, tmp_path):
    victim = write(tmp_path / "m.onnx", more=[LABEL], outputs={"label": INT64})
    assert outcomes(evaluate, toy, victims=[victim], attacks=["rays"]) == outcomes(evaluate, toy, attacks=["rays"])
    with pytest.raises(QuintainError, match=r"attacks\[0\].*label"):
        outcomes(evaluate, toy, victims=[victim], attacks=["square"])


def test_top_scores_are_top_k_access(evaluate, toy, tmp_path):
    victim = write(tmp_path / "m.onnx", more=[SOFTMAX, TOP], outputs={"values": FLOAT, "indices": INT64})
    threat = {"eps": 0.04, "budget": 50, "access": "top-k", "top_k": 2}
    assert outcomes(evaluate, toy, victims=[victim]) == outcomes(evaluate, toy, threat=threat)


def test_an_input_of_bytes_implies_8_bit_images(evaluate, toy, tmp_path):
    victim = write(tmp_path / "m.onnx", shape=("N", 8, 8, 3), kind=UINT8)
    threat = {"eps": 0.04, "budget": 50, "levels": 256}
    assert outcomes(evaluate, toy, victims=[victim]) == outcomes(evaluate, toy, threat=threat)


def test_the_jobs_of_the_manual(client, toy, tmp_path):
    path = write(tmp_path / "model.onnx")["path"]
    runs = [client.run(job, {"victims.onnx.path": path}) for job in jobs_on("onnx", toy)]
    assert [run.status()["state"] for run in runs] == ["done", "done"]


def test_mistakes_name_their_cause(client, campaign, tmp_path):
    def refused(victim, message, **keys):
        with pytest.raises(QuintainError, match=message):
            client.plan(campaign(victims=[victim], **keys))

    path = tmp_path / "m.onnx"
    refused(write(path), "gives no gradients", attacks=["pgd"])
    refused(write(path, shape=("N", 5, 8, 8)), "no image's")
    refused(write(path, shape=("N", 3, 9, 9)), r"On images of shape \(3, 9, 9\)")
    copy = node("Identity", ["logits"], ["copy"])
    unclear = write(path, more=[copy], outputs={"row": FLOAT, "copy": FLOAT})
    refused(unclear, "Set `labels`, `scores` or both. Choose from: copy, row")
    assert client.plan(campaign(victims=[{**unclear, "scores": "copy"}]))["cells"]
    external = write(path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    (tmp_path / "weights.bin").unlink()
    refused(external, "weights.bin, which is not beside it")
    path.write_text("version https://git-lfs.example/spec/v1")
    refused(external, "not an ONNX file")

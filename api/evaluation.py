"""`evaluate`: a black-box campaign on a model and images in memory, in one call."""

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from quintain.core import live
from quintain.core.errors import QuintainError, suggest
from quintain.core.work import Json
from quintain.jobs.client import Client
from quintain.jobs.output import display
from quintain.jobs.planning.planner import explain
from quintain.live_objects import LiveObjects, plain
from quintain.result import Evaluation
from quintain.tasks.blackbox.campaign import Blackbox
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.in_memory import LabelledImages, ReadOptions
from quintain.tasks.images.victims.live import Live
from quintain.tasks.images.victims.victim import Victim
from quintain.tasks.nn.borrowing import Borrowed
from quintain.tasks.nn.seeding import seeded

_VICTIM_KEYS = Live.model_fields.keys() - {"model"}
_CAMPAIGN_KEYS = Blackbox.model_fields.keys() - {"family", "victims"}
_DATA_KEYS = {"limit", "train", "validation", "classes"}
_TRAINING = "The model was in training mode. It was evaluated in evaluation mode, and then put back."


def evaluate(
    model: Any, x: Any, y: Any = None, *, client: Client | None = None, progress: bool = True, **keys: Any
) -> Evaluation:
    """Attack a model, as in `evaluate(model, x, y, eps=8 / 255).robust_accuracy`.

    `model` is a module or a function from (N, C, H, W) images in [0, 1] to scores, or a victim as a campaign file
    names it. `x` and `y` are tensors or arrays, or `x` alone is a Dataset or a DataLoader. The keywords are the keys
    of a threat (`eps`, `norm`, `budget`, …), of a campaign (`attacks`, `defenses`, `seed`, …), of the victim (`mean`,
    `std`, `output`, …), and `limit`, `train`, `validation` and `classes`. It runs in this process, or wherever
    `client` runs campaigns.
    """
    known = {*Threat.model_fields, *_VICTIM_KEYS, *_CAMPAIGN_KEYS, *_DATA_KEYS}
    for key in sorted(keys.keys() - known):
        raise QuintainError(f"evaluate has no keyword '{key}'. {suggest(key, known)}")
    if not (callable(model) or isinstance(model, str | Victim) or (isinstance(model, dict) and "name" in model)):
        raise QuintainError(f"The model must be an nn.Module or a function, not a {type(model).__name__}.")
    client = client or Client(executor="inline")
    with _global_state_kept(), Borrowed() as borrowed, tempfile.TemporaryDirectory(prefix="quintain-") as folder:
        images, data = _data(x, y, keys, Path(folder))
        here = client.settings.executor == "inline"
        common = {key: plain(keys[key]) for key in keys.keys() & {"mean", "std"}}
        objects = LiveObjects(borrowed, images, {**common, "threads": torch.get_num_threads() if here else 1})
        campaign = _campaign(model, objects, data, keys)
        if here:
            campaign["execution"] = {"device": objects.device, **campaign.get("execution", {})}
        else:
            campaign["plugins"] = [*_listed(campaign.get("plugins", [])), objects.as_plugin(Path(folder))]
        live.add(objects.by_id)
        borrowed.callback(live.remove, objects.by_id)
        with display.watching() if progress else contextlib.nullcontext() as watch:
            # In a copy of the client, so that the worker and its loaded models go with this call.
            campaign_id = copy.copy(client).run(campaign, watch=watch, wait_for_mlflow=False).id
    result = Evaluation.of(client, campaign_id, images, [_TRAINING] * borrowed.was_training)
    for remark in (*result.errors, *(f"The result is in doubt: {doubt}" for doubt in result.doubts)):
        warnings.warn(remark, stacklevel=2)
    return result


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _data(x: Any, y: Any, keys: Json, folder: Path) -> tuple[LabelledImages, Json]:
    """The test images, and the campaign's `data` with each part that was in memory written to `folder`."""
    data = {**keys.get("data", {}), **{key: keys[key] for key in _DATA_KEYS & keys.keys()}}
    if fixed := data.keys() & {"test", "part", "size", "channels"}:
        raise QuintainError(f"evaluate attacks `x` as it is, so it takes no data.{min(fixed)}.")
    given = {key: plain(keys[key]) for key in keys.keys() & {"seed", "mean", "std"}}
    try:
        options = ReadOptions(limit=data.pop("limit", None), **given)
    except ValidationError as error:
        raise QuintainError(explain(error.errors()[0])) from None
    for part in ("train", "validation"):
        if not isinstance(source := data.get(part), str | Path | dict | None):
            pair = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
            data[part] = LabelledImages.read(pair[0], pair[1], options.replace(limit=None)).save(folder / part)
    images = LabelledImages.read(x, y, options)
    return images, {**data, "test": images.save(folder / "test")}


def _campaign(model: Any, objects: LiveObjects, data: Json, keys: Json) -> Json:
    campaign = {key: objects.convert(value, key) for key, value in keys.items() if key in _CAMPAIGN_KEYS - {"data"}}
    changes = {key: plain(value) for key, value in keys.items() if key in Threat.model_fields}
    threats = [{**each, **changes} for each in _listed(campaign.get("threat", {}))]
    victim = objects.convert(model, "victims")
    victim = {"name": victim} if isinstance(victim, str) else victim
    victim |= {key: plain(value) for key, value in keys.items() if key in _VICTIM_KEYS}
    return {
        "name": "evaluate",
        "family": "blackbox",
        **campaign,
        "data": data,
        "victims": [victim],
        "threat": threats if threats[1:] else threats[0],
    }


@contextlib.contextmanager
def _global_state_kept() -> Iterator[None]:
    """Steps seed the generators and set torch's threads and flags, as they may in a worker of their own."""
    with contextlib.ExitStack() as stack, seeded(0), torch.inference_mode(False):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if torch.cuda.is_available():
            cudnn: Any = torch.backends.cudnn
            for operator in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            with contextlib.suppress(RuntimeError):  # It has no one value once those two differ.
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        yield

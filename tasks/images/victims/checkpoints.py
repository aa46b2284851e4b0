"""Finding a model's weights among all that a training script saved."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from quintain.core.errors import QuintainError
from quintain.tasks.images.victims.saved_tensors import State

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""What DataParallel, torch.compile and their like put into a weight's name, at any depth."""
_USUAL = ("", "state_dict", "model_state_dict", "model_state", "model", "net", "weights")
_AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|averaged)(?![a-z])")
_TRAINING_ONLY = re.compile(
    r"(?i)(?<![a-z])(loss(es)?|criteri(on|a)|metrics?|acc(uracy)?|opt(im(i[sz]er)?)?|scheduler|scaler|callbacks|rng|"
    r"aux\w*|epoch|class_weights?|n_averaged|total_ops|total_params)(?![a-z])"
)
_ODD_COUNT = 1009
"""A number of classes that no layer has by chance, which marks the layers that depend on it."""


@dataclass(frozen=True)
class _Match:
    """The weights under one prefix of a checkpoint, against those of a part of the model."""

    holder: nn.Module
    prefix: str
    weights: State
    """By the holder's names."""
    faults: list[str]

    @property
    def key(self) -> str:
        return self.prefix.removesuffix(".")


def load_state(module: nn.Module, state: State, note: Callable[[str], None] | None = None) -> None:
    """Load every weight or none. The state may be that of the one part of `module` that has the parameters."""
    match = _choose(module, state, None, note)
    own = match.holder.state_dict()
    if not any(getattr(tensor, "is_meta", False) for tensor in own.values()):
        match.holder.load_state_dict(own | match.weights)


def fitted(build: Callable[[int], nn.Module], state: State, note: Callable[[str], None]) -> tuple[nn.Module, int]:
    """The architecture, without weights, with as many classes as the state has; and that number."""
    with torch.device("meta"):
        match = _choose(build(_ODD_COUNT), state, _ODD_COUNT, None)
        own = match.holder.state_dict()
        heads = [weight for name, weight in match.weights.items() if own[name].shape[:1] == (_ODD_COUNT,)]
        classes = len(heads[-1]) if heads else _ODD_COUNT
        module = build(classes)
    load_state(module, state, note)
    return module, classes


def _choose(module: nn.Module, state: State, any_size: int | None, note: Callable[[str], None] | None) -> _Match:
    total = len(list(module.parameters()))
    for holder in (holders := [part for part in module.modules() if len(list(part.parameters())) == total]):
        if fitting := [match for match in _matches(holder, state, any_size) if not match.faults]:
            break
    else:
        found = (match for holder in holders for match in _matches(holder, state, any_size))
        faults = min(found, key=lambda match: (-len(match.weights), len(match.faults))).faults
        more = f", and {len(faults) - 2} more differences" if len(faults) > 2 else ""
        raise QuintainError(f"The checkpoint does not fit the model: it {' and '.join(faults[:2])}{more}.")

    fitting.sort(key=lambda match: (_rank(match.key), len(match.key)))
    best = fitting[0]
    others = [match for match in fitting[1:] if not _same(match.weights, best.weights)]
    if others and _rank(others[0].key) == _rank(best.key):
        keys = ", ".join(f"'{match.key}'" for match in (best, *others))
        raise QuintainError(f"The checkpoint holds several sets of weights: {keys}. Set `checkpoint_key` to one.")
    if note and others:
        keys = " or ".join(f"'{match.key}'" for match in others)
        note(f"The checkpoint's weights under '{best.key}' are used. It also holds {keys}: see `checkpoint_key`.")
    prefixes = tuple(match.prefix for match in fitting)
    unused = [name for name in state if not name.startswith(prefixes) and not _is_for_training(name)]
    if note and unused:
        note(f"The model has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
    return best


def _same(first: State, second: State) -> bool:
    return all(map(torch.equal, first.values(), second.values()))


def _rank(key: str) -> tuple[bool, int]:
    """The trained weights come before their running average, and usual names before others."""
    top = key.partition(".")[0]
    return bool(_AVERAGED.search(key)), _USUAL.index(top) if top in _USUAL else len(_USUAL)


def _is_for_training(name: str) -> bool:
    return bool(_TRAINING_ONLY.search(name) or _AVERAGED.search(name))


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _matches(holder: nn.Module, state: State, any_size: int | None) -> list[_Match]:
    """A match for each prefix under which the most of the holder's names are found."""
    own = {name: value for name, value in holder.state_dict().items() if torch.is_tensor(value)}
    names = {_bare(name): name for name in own if not name.endswith("num_batches_tracked")}
    optional = {_bare(name) for name, _ in holder.named_buffers() if _TRAINING_ONLY.search(name)}
    counts = Counter[str]()
    for parts in (name.split(".") for name in state):
        for start, part in enumerate(parts):
            if part not in _WRAPPERS and _bare(".".join(parts[start:])) in names:
                prefix = parts[:start]
                while prefix and prefix[-1] in _WRAPPERS:
                    prefix.pop()
                counts["".join(f"{each}." for each in prefix)] += 1

    def match(prefix: str) -> _Match:
        inner = tuple(other for other in prefixes if len(other) > len(prefix))
        inside = (name for name in state if name.startswith(prefix) and not name.startswith(inner))
        given = {_bare(name[len(prefix) :]): state[name] for name in inside}
        weights = {name: given[bare] for bare, name in names.items() if bare in given}
        faults = [f"lacks {bare}" for bare in names if bare not in given and bare not in optional]
        for name, weight in weights.items():
            shape, wanted = tuple(weight.shape), tuple(own[name].shape)
            if len(shape) != len(wanted) or any(b not in (a, any_size) for a, b in zip(shape, wanted, strict=True)):
                faults.append(f"has {_bare(name)} of shape {shape}, not {wanted}")
        extra = (bare for bare in given if bare not in names and not bare.endswith("num_batches_tracked"))
        faults += [f"has an extra {bare}" for bare in extra if not _is_for_training(bare)]
        return _Match(holder, prefix, weights, faults)

    most = max(counts.values(), default=0)
    prefixes = [prefix for prefix, count in counts.items() if count >= most - len(optional)] or [""]
    return [match(prefix) for prefix in prefixes]

"""A GPU for machines without one: tensors that hold CPU data, say they are on `cuda`, and keep to CUDA's rules.

It sees calls to torch from Python, so not the inside of an operator or of a backward pass. It computes with the
CPU's kernels and global generator: it finds misplaced tensors and waits, but no fault of a kernel, stream or memory.
"""

import collections
import contextlib
import functools
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from quintain.jobs.runtime.worker import Worker

CUDA = torch.device("cuda", 0)
PLACE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "bincount"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
MAY_MIX = {"copy_", "data", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def on_gpu(tensor):
    """The mark is on the storage, so views and parameters share it."""
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def marked(result):
    for tensor in tensors(result):
        tensor.untyped_storage().on_gpu = True
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type == "cuda"
        return generator


class Graph:
    """Replaying repeats the captured calls, on the tensors of the capture."""

    def __init__(self):
        self.calls = []

    def replay(self):
        for call, result in self.calls:
            for kept, fresh in zip(tensors(result), tensors(call()), strict=True):
                kept.copy_(fresh)


class Gpu(TorchFunctionMode):
    """Counts each `read` and `upload`, which wait for all that the GPU has queued, and each `pinned` upload."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()
        self.graph = None

    def count(self, kind):
        if self.graph:
            raise RuntimeError(f"CUDA error: a {kind} is not permitted when a stream is capturing")
        self.counts[kind] += 1

    @contextlib.contextmanager
    def present(self):
        cuda = mock.MagicMock(CUDAGraph=Graph, graph=self.capture)
        with (
            mock.patch("torch.Generator", Generator),
            mock.patch("torch.nn.RNNBase.flatten_parameters"),  # It calls cuDNN.
            mock.patch("quintain.tasks.nn.accelerate.cuda_graphs.torch", cuda=cuda, channels_last=torch.channels_last),
            self,
        ):
            yield self

    @contextlib.contextmanager
    def capture(self, graph, **options):
        self.graph = graph
        yield
        self.graph = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        given = tensors(args, kwargs)
        there = [tensor for tensor in given if on_gpu(tensor)]
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        if name == "pin_memory" and not there:
            copy = args[0].clone()
            copy.untyped_storage().pinned = True
            return copy
        if name in PLACE and there:
            return PLACE[name]
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name == "backward" and not there:  # ART's backward pass on the CPU asks the model on the GPU.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)

        asked = kwargs.get("device")
        gpu = bool(there) if asked is None else torch.device(asked).type == "cuda"
        if (generator := kwargs.get("generator")) and getattr(generator, "on_gpu", False) != gpu:
            raise RuntimeError(f"Expected a generator on the tensor's device in {name}")
        if not gpu:
            return func(*args, **kwargs)
        if name == "new_tensor" or (name in ("tensor", "as_tensor") and not there):
            self.count("upload")
            return marked(func(*args, **{**kwargs, "device": "cpu"}).clone())
        if asked is not None:
            return marked(func(*args, **{**kwargs, "device": "cpu"}))

        here = [tensor for tensor in given if not on_gpu(tensor)]
        self.check(name, args, here)
        result = func(*args, **kwargs)
        if self.graph:
            self.graph.calls.append((functools.partial(func, *args, **kwargs), result))
        marked([tensor for tensor in tensors(result) if not any(tensor is other for other in here)])
        return result

    def check(self, name, args, here):
        """For a call with tensors on the GPU, and `here` on the CPU."""
        if name in ("numpy", "__array__", "pin_memory"):
            raise TypeError(f"Can't call {name} on a cuda tensor. Use Tensor.cpu() first.")
        to_host = any(args[0] is tensor for tensor in here)
        indices = tensors(args[1]) if name in INDEXING else []
        if name in READS | SIZED_BY_DATA or any(index.dtype == torch.bool and on_gpu(index) for index in indices):
            self.count("read")
        if name == "copy_" and here:
            self.count("read" if to_host else "upload")
        if name in INDEXING and not to_host:
            # An index may come from the CPU, and so may what is assigned to a slice.
            allowed = indices or here
            if any(tensor.ndim and not on_gpu(tensor) for tensor in allowed):
                self.count("upload")
            here = [tensor for tensor in here if not any(tensor is other for other in allowed)]
        scalars_pass = name not in ("cat", "stack") and not (to_host and name.endswith("_") and name[-2] != "_")
        if name not in MAY_MIX and any(tensor.ndim or not scalars_pass for tensor in here):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found cuda:0 and cpu")

    def move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*(args if name == "to" else [name]), **kwargs)
        was = on_gpu(tensor)
        gpu = was if device is None else device.type == "cuda" or any(map(on_gpu, tensors(args)))
        if gpu != was:
            pinned = non_blocking and getattr(tensor.untyped_storage(), "pinned", False)
            self.count("read" if was else "pinned" if pinned else "upload")
        result = tensor.to("cpu" if gpu else device, dtype, copy=copy or gpu != was, memory_format=layout)
        return marked(result) if gpu else result


@contextlib.contextmanager
def workers_on_a_gpu():
    """Every inline step runs on a `Gpu`. Yields the counts by the name of the step."""
    counts, run = collections.defaultdict(collections.Counter), Worker.run

    def on_a_gpu(worker, assignment, report, host):
        worker.device = "cuda"
        with Gpu().present() as gpu:  # A mode belongs to a thread, and each step has its own.
            result = run(worker, assignment, report, host)
        counts[assignment.spec["name"]].update(gpu.counts)
        return result

    with mock.patch.object(Worker, "run", on_a_gpu):
        yield counts

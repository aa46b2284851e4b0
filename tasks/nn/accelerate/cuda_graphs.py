"""Replaying a network as CUDA graphs, which spares a small model the cost of launching each kernel."""

import torch
from torch import Tensor, nn


class Graphed(nn.Module):
    """A graph for each power of two that a batch is padded to. It gives no gradients."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return self.network(x)  # type: ignore[no-any-return]
        shape = (1 << (len(x) - 1).bit_length(), *x.shape[1:])
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(x.new_zeros(shape).contiguous(memory_format=torch.channels_last))
        graph, inputs, outputs = self._graphs[shape]
        inputs[: len(x)] = x
        graph.replay()
        return outputs[: len(x)].clone()

    def _capture(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries must choose their kernels before the capture.
            self.network(inputs.clone())
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = self.network(inputs.clone())
        return graph, inputs, outputs

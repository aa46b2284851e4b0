import os
from unittest import mock

import psutil
import pytest
import torch
from engine_kit import until

from quintain.tasks.nn.fitting import fit


def during_an_update(device, observe):
    seen = []

    def update(batch):
        seen.append(observe())
        return torch.zeros(())

    fit(mock.Mock(device=device), {}, 1, 0, lambda epoch: [0], update, resumable=False)
    return seen[0]


@pytest.mark.parametrize(("device", "expected"), [("cuda", (True, False, False)), ("cpu", (False, True, True))])
def test_training_on_a_gpu_takes_repeatable_kernels_and_puts_the_settings_back(monkeypatch, device, expected):
    def settings():
        fused_attention = torch.backends.cuda.mem_efficient_sdp_enabled()
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, fused_attention

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert during_an_update(device, settings) == expected
    assert settings() == (False, True, True)


def test_openmp_has_more_threads_than_cpus_while_several_train(monkeypatch):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    before = threads()
    added = during_an_update("cpu", threads) - before
    assert len(added) > len(os.sched_getaffinity(0))
    until(lambda: not added & threads())

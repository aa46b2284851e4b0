import importlib
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from quintain.core import keys, metrics, seeds, versions
from quintain.core.batching import Batcher
from quintain.core.errors import blames_sample, out_of_memory, redact


@pytest.mark.slow
@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_rates_have_wilsons_interval(counts):
    found = metrics.rate("", *counts)
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(*counts).proportion_ci(method="wilson")))


@pytest.mark.parametrize(("n", "ranks"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))])
def test_a_medians_interval_uses_the_tabulated_ranks(n, ranks):
    found = metrics.median("", range(n, 0, -1), (0, 999))
    assert (found.value, found.low, found.high) == ((n + 1) / 2, *ranks)


def test_too_little_data_claims_nothing():
    few = metrics.median("", [3, 4, 5], (0, 999))
    assert (few.low, few.high) == (0, 999)
    assert metrics.rate("", 0, 0).value is metrics.median("", [], (0, 1)).value is None


def test_a_means_interval_is_students():
    values = [1.0, 2.0, 4.0, 8.0]
    found = metrics.mean("", values)
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_row_seeds_are_splitmix64_and_uniform():
    assert seeds.mix(np.zeros(1, np.uint64), 0)[0] == 0xE220A8397B1DCDAF
    draws = seeds.uniform(seeds.mix(np.full(5000, seeds.derive(0, "a"), np.uint64), np.arange(5000, dtype=np.uint64)))
    assert stats.kstest(draws, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("postgresql://me:p@ss/w:rd@db:5432/x failed", "postgresql://me:***@db:5432/x failed"),
        ("postgresql://db/x?password=abc&ssl=1", "postgresql://db/x?password=***&ssl=1"),
        ("http://host:5000/a and me@example.org", "http://host:5000/a and me@example.org"),
    ],
)
def test_passwords_are_hidden(text, hidden):
    assert redact(text) == hidden


def test_builds_of_one_torch_release_match_and_other_releases_do_not():
    assert versions.mismatch({"torch": "2.9.1+cpu"}, {"torch": "2.9.1+cu130"}) is None
    assert versions.mismatch({"torch": "2.9.1"}, {"torch": "2.10.0"}) == "torch 2.9.1 here but 2.10.0"


def test_running_out_of_memory_halves_the_batch_and_says_so():
    class Cramped:
        notes = []  # noqa: RUF012
        room = 5

        def batch_size(self, inputs):
            return 32

        def __call__(self, inputs, seeds):
            if len(inputs) > self.room:
                raise RuntimeError("CUDA out of memory.")
            return inputs + seeds

    batcher, values = Batcher(Cramped()), np.arange(32)
    assert (batcher(values, 2 * values) == 3 * values).all()
    assert batcher.notes == ["batch halved to 4 after running out of memory"]
    batcher.loaded.room = 0
    with pytest.raises(RuntimeError, match="out of memory"):
        batcher(values, values)


@pytest.mark.parametrize(
    ("message", "memory", "sample"),
    [
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", False, False),
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`", False, False),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", False, False),
        ("GET was unable to find an engine to execute this computation", False, False),
        ("Unable to find a valid cuDNN algorithm to run convolution", False, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True, False),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True, False),
        ("mat1 and mat2 shapes cannot be multiplied (1x3 and 4x2)", False, True),
    ],
)
def test_a_fault_of_the_gpu_is_blamed_on_no_sample(message, memory, sample):
    error = RuntimeError(message)
    assert (out_of_memory(error), blames_sample(error)) == (memory, sample)


def test_a_key_follows_the_code_that_a_spec_imports_but_not_its_comments(tmp_path, monkeypatch):
    package = tmp_path / "keyed"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "spec.py").write_text("from quintain.core.spec import Spec\nfrom . import maths\nclass Mine(Spec): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(maths, other=""):
        (package / "maths.py").write_text(maths)
        (package / "other.py").write_text(other)
        keys._code_digest.cache_clear()
        keys._read_module.cache_clear()
        return keys.key_of(importlib.import_module("keyed.spec").Mine())

    assert key('"""A."""\nx = 1') == key('"""B."""\nx = (1)  # why', other="y = 2") != key('"""A."""\nx = 2')

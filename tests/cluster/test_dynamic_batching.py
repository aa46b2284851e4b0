import threading
import time

import numpy as np
import pytest

from quintain.cluster.dynamic_batching import DynamicBatcher


@pytest.mark.parametrize(("merge", "sizes"), [(True, [1, 6, 1, 2, 3]), (False, [1, 1, 2, 3])])
def test_waiting_calls_are_merged_and_a_bad_one_fails_alone(merge, sizes):
    seen, answers, gate = [], {}, threading.Event()

    def forward(reference, inputs, seeds, arguments):
        gate.wait()
        seen.append(len(inputs))
        if 2 in inputs:
            raise ValueError
        return inputs * 10

    batcher = DynamicBatcher(forward, merge)

    def call(value):
        try:
            answers[value] = batcher("model", np.full(max(1, value), value), None, {}).tolist()
        except ValueError:
            answers[value] = "error"

    threads = [threading.Thread(target=call, args=(value,)) for value in range(4)]
    for count, thread in enumerate(threads):
        thread.start()
        while len(batcher._waiting) != count or not batcher._busy.locked():
            time.sleep(0.001)
    gate.set()
    for thread in threads:
        thread.join()
    assert answers == {0: [0], 1: [10], 2: "error", 3: [30, 30, 30]}
    assert sorted(seen) == sorted(sizes)

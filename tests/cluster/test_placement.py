import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quintain.cluster.dynamic_batching import DynamicBatcher
from quintain.cluster.placement import TASKS_PER_GPU_HOST, Placement
from quintain.core.campaign import Execution
from quintain.core.steps import Needs
from quintain.core.work import Assignment


def step(model="m", execution=None, **needs):
    return Assignment("", {}, {}, [model] if model else [], Needs(**needs), Execution(**execution or {}), [])


def cluster(share=1.0, **nodes):
    placement = Placement(share)
    placement.update(nodes)
    return placement


def test_small_models_run_beside_and_large_ones_are_queried():
    placement = cluster(a={"CPU": 2})
    assert [placement.take(step(large=large)).beside for large in (False, True)] == [True, False]
    assert placement.take(step()) is None


def test_a_model_goes_back_to_the_host_that_has_it():
    placement = cluster(a={"CPU": 2})
    allocations = [placement.take(step(model)) for model in "xy"]
    for allocation in allocations:
        placement.release(allocation)
    assert placement.take(step("y")).host is allocations[1].host


def test_replicas_follow_load_on_fractional_gpus():
    placement = cluster(0.5, head={"CPU": 8}, gpu={"CPU": 1, "GPU": 1})
    allocations = [placement.take(step()) for _ in range(6)]
    assert {(allocation.host.node.id, allocation.host.gpu_share, allocation.beside) for allocation in allocations} == {
        ("gpu", 0.5, False)
    }
    assert allocations[0].host is allocations[1].host is not allocations[2].host
    assert [host.tasks for host in placement.nodes["gpu"].hosts if host.gpu_share] == [3, 3]


def test_training_is_not_starved_of_the_only_gpu():
    placement = cluster(a={"CPU": 4, "GPU": 1})
    query = placement.take(step())
    assert placement.take(step(None, resident=True)) is None
    assert placement.take(step()) is None
    placement.release(query)
    placement.new_round(0)
    assert placement.take(step(None, resident=True)).host.gpu_share == 1


def test_a_node_that_keeps_losing_steps_is_avoided_for_a_while():
    placement = cluster(a={"CPU": 1})
    for _ in range(2):
        placement.release(allocation := placement.take(step()))
        placement.record(allocation, lost=True, now=0)
        placement.new_round(0)
    assert placement.take(step()) is None
    placement.new_round(3)
    assert placement.take(step())


@pytest.mark.parametrize(
    "execution", [{"device": "cuda"}, {"resources": {"A100": 1}}, {"device": "cuda", "resources": {"ssd": 1}}]
)
def test_what_no_single_node_has_is_refused(execution):
    nodes = {"a": {"CPU": 2, "ssd": 1}, **({"b": {"CPU": 2, "GPU": 1}} if len(execution) > 1 else {})}
    assert cluster(**nodes).refusal(Execution(**execution)).startswith("No node")
    assert cluster(**nodes).refusal(Execution()) is None


@given(
    gpus=st.integers(0, 2),
    steps=st.lists(
        st.builds(
            step,
            st.sampled_from([None, *"abcde"]),
            resident=st.booleans(),
            large=st.booleans(),
            threads=st.integers(1, 4),
        ),
        max_size=30,
    ),
)
def test_every_step_is_placed_in_the_end_and_nothing_is_oversubscribed(gpus, steps):
    placement = cluster(a={"CPU": 2}, b={"CPU": 3, **({"GPU": gpus} if gpus else {})})
    allocations = []
    for each in steps:
        while not (allocation := placement.take(each)):
            placement.release(allocations.pop(0))  # With nothing left to release, this would be a deadlock.
            placement.new_round(0)
        allocations.append(allocation)
        for node in placement.nodes.values():
            assert node.busy <= node.slots
            for host in node.hosts:
                users = [allocation for allocation in allocations if allocation.host is host]
                shared = host.gpu_share and not any(allocation.beside for allocation in users)
                assert len(users) <= (TASKS_PER_GPU_HOST if shared else 1)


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

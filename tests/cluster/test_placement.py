"""Placement and reservations against a stand-in for Ray, on a simulated clock."""

import itertools
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from quintain.cluster.placement import TASKS_PER_GPU_HOST, Placement, offers
from quintain.cluster.reservations import IDLE_AUTOSCALED_HOST_SECONDS, LINGER_SECONDS, Reservations
from quintain.core.campaign import Execution
from quintain.core.steps import Needs
from quintain.core.work import Assignment


def step(model="m", execution=None, **needs):
    return Assignment("", {}, {}, [model] if model else [], Needs(**needs), Execution(**execution or {}), [])


class Site:
    """Campaigns are lists of steps, which are offered as the supervisor does. The first node is the head."""

    def __init__(self, share=1.0, types=(), **nodes):
        self.placement, self.now = Placement(share), 0.0
        self.placement.node_types = list(types)
        self.reservations = Reservations(self.placement, self, self.end_host, next(iter(nodes)))
        self.nodes, self.others = nodes, Counter()
        self.pending, self.granted, self.numbers = {}, {}, itertools.count(1)
        self.running = []

    def create(self, request, near):
        self.pending[group := next(self.numbers)] = request, near
        return group

    def remove(self, group):
        assert self.pending.pop(group, None) or self.granted.pop(group)

    def end_host(self, host):
        assert host.idle or host.node.id not in self.nodes
        host.actor = None

    def held(self, resource, node=None):
        return sum(r.amount for r, at in self.granted.values() if r.resource == resource and node in (None, at))

    def asked(self, resource):
        return sum(request.amount for request, _ in self.pending.values() if request.resource == resource)

    def grant(self):
        for group, (request, near) in list(self.pending.items()):
            for name in sorted(request.nodes or self.nodes, key=lambda name: (name != near, name)):
                used = self.held(request.resource, name) + self.others[name, request.resource]
                if offers(self.nodes.get(name, {}), {**dict(request.extra), request.resource: used + request.amount}):
                    self.granted[group] = self.pending.pop(group)[0], name
                    self.reservations.grant(group, self.placement.nodes[name], self.now)
                    break

    def round(self, *campaigns, seconds=0.01):
        self.now += seconds
        self.placement.update(self.nodes)
        self.grant()
        self.reservations.give_back_unused(self.now)
        self.placement.new_round(self.now)
        started = []
        for steps in campaigns:
            while steps:
                first = Assignment(**{**vars(steps[0]), "backlog": steps.count(steps[0])})
                if not (allocation := self.placement.take(first)):
                    break
                steps.pop(0)
                started.append(allocation)
                if allocation.host:
                    allocation.host.actor, allocation.host.last_used = "actor", self.now
        self.reservations.follow_demand(self.now)
        self.running += started
        return started

    def start(self, *campaigns):
        """All that starts before any step ends."""
        return [allocation for _ in range(12) for allocation in self.round(*campaigns)]

    def end(self, *allocations):
        for allocation in allocations or list(self.running):
            self.running.remove(allocation)
            self.placement.release(allocation)

    def wait(self, seconds, *campaigns):
        return [allocation for _ in range(int(seconds * 2) + 2) for allocation in self.round(*campaigns, seconds=0.5)]


def test_small_models_run_beside_and_large_ones_are_queried():
    started = Site(a={"CPU": 2}).start([step(), step(large=True), step()])
    assert [allocation.beside for allocation in started] == [True, False]


def test_steps_hold_their_threads_in_ray_and_give_them_back():
    site = Site(a={"CPU": 8})
    first, _ = site.start([step(threads=4), step()])
    assert site.held("CPU") == 5
    site.end(first)
    site.wait(LINGER_SECONDS)
    assert site.held("CPU") == 1
    site.end()
    site.wait(LINGER_SECONDS)
    assert not site.granted and not site.pending


def test_a_chain_of_small_steps_does_not_keep_the_cpus_of_a_wide_one():
    site = Site(a={"CPU": 8})
    site.start([step(threads=8)])
    for _ in range(5):
        site.end()
        assert site.wait(1, [step()])
    assert site.held("CPU") == 1


def test_a_backlog_passes_from_step_to_step_without_asking_ray_again():
    site, steps = Site(a={"CPU": 2}), [step()] * 100
    while site.round(steps) or steps:
        site.end()
    assert next(site.numbers) == 3


def test_a_later_campaign_goes_back_to_the_host_that_has_its_model():
    site = Site(a={"CPU": 1}, b={"CPU": 1})
    _, second = site.start([step("x"), step("y")])
    site.end()
    site.wait(600)
    assert site.held("CPU") == 0
    assert [allocation.host for allocation in site.start([step("y")])] == [second.host] and second.node.id == "b"


def test_replicas_follow_load_on_fractional_gpus():
    site = Site(0.5, gpu={"CPU": 1, "GPU": 1}, other={"CPU": 8})
    started = site.start([step()] * 6)
    assert [(each.host.node.id, each.beside) for each in started] == [("gpu", False)] * 6
    assert started[0].node.id == "gpu", "the host has a CPU on its own node"
    site = Site(0.5, gpu={"CPU": 8, "GPU": 1})
    started = site.start([step()] * 6)
    assert started[0].host is started[1].host is not started[2].host
    assert [host.tasks for host in site.placement.nodes["gpu"].hosts] == [3, 3]
    assert (site.held("GPU"), site.held("CPU")) == (1, 6)


def test_another_model_gets_another_gpu():
    first, second = Site(a={"CPU": 2, "GPU": 4}).start([step("x"), step("y")])
    assert first.host is not second.host


def test_training_is_not_starved_of_the_only_gpu():
    site, training, queries = Site(a={"CPU": 4, "GPU": 1}), [step(None, resident=True)], [step()] * 9
    site.start([step()])
    assert site.start(training, queries) == []
    site.end()
    [allocation] = site.start(training, queries)
    assert allocation.beside and allocation.host.gpu_group and allocation.cpus == 1


@pytest.mark.parametrize("ahead", [step(execution={"device": "cpu"}, threads=4), step(resident=True)])
def test_a_step_ahead_in_line_is_not_starved_by_small_ones(ahead):
    site, first = Site(a={"CPU": 4, "GPU": 1}), [ahead]
    small = [step(execution={"device": "cpu"})] * 100
    site.start(small)
    site.start(first, small)
    for _ in range(4):
        if first:
            site.end(site.running[0])
            site.wait(10, first, small)
    assert not first and len(small) >= 96


def test_a_step_that_another_job_leaves_no_room_for_holds_up_nobody():
    site, wide, small = Site(a={"CPU": 4}), [step(threads=4)], [step()] * 6
    site.others["a", "CPU"] = 1
    for _ in range(2):
        assert len(site.start(wide, small)) == 3
        site.end()
    assert site.wait(10, wide) == [] and site.held("CPU") == 0
    site.others.clear()
    assert site.start(wide)


def test_wide_steps_fill_a_node_whatever_was_reserved_before():
    site = Site(a={"CPU": 4})
    site.start([step()])
    site.end()
    assert len(site.start([step(threads=2)] * 9)) == 2


@pytest.mark.parametrize(("resource", "steps"), [("CPU", [step(None)] * 99), ("GPU", [step(resident=True)] * 99)])
def test_a_job_that_waits_gets_half_of_the_cluster(resource, steps):
    site = Site(a={"CPU": 4, "GPU": 4})
    assert len(site.start(steps)) == 4
    site.placement.contended = {resource}
    for _ in range(4):
        site.end()
        site.wait(1, steps)
    assert (len(site.running), site.held(resource), site.asked(resource)) == (2, 2, 0)
    site.placement.contended = set()
    assert len(site.start(steps)) == 2


def test_an_idle_host_keeps_its_gpu_until_another_job_wants_it():
    site = Site(a={"CPU": 2, "GPU": 1})
    site.start([step(resident=True)])
    site.end()
    site.wait(600)
    assert (site.held("GPU"), site.held("CPU")) == (1, 0)
    site.placement.contended = {"GPU"}
    site.round()
    assert site.held("GPU") == 0


def test_the_backlog_is_demand_and_idle_hosts_leave():
    site, steps = Site(types=[{"CPU": 4}], head={"CPU": 0}), [step()] * 6
    assert site.start(steps) == [] and site.asked("CPU") == 6
    site.nodes |= {"a": {"CPU": 4}}
    assert len(site.start(steps)) == 4 and site.asked("CPU") == 2
    steps.clear()
    site.end()
    site.wait(IDLE_AUTOSCALED_HOST_SECONDS + 1)
    assert not (site.pending or site.granted or site.placement.nodes["a"].hosts)


def test_a_slow_round_does_not_withdraw_the_demand():
    site, steps = Site(types=[{"CPU": 4}], head={"CPU": 0}), [step()] * 6
    for _ in range(3):
        site.round(steps, seconds=10 * LINGER_SECONDS)
    assert list(site.pending) == [1, 2, 3, 4, 5, 6]


def test_a_huge_backlog_asks_for_no_more_than_could_be_had_soon():
    fixed, growing = Site(a={"CPU": 2}), Site(types=[{"CPU": 4}], a={"CPU": 2})
    for site in (fixed, growing):
        site.start([step()] * 1000)
    assert (fixed.asked("CPU"), growing.asked("CPU")) == (0, 32)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_pool_at_zero_is_waited_for(device):
    site = Site(types=[{"CPU": 4, "GPU": 1}], head={"CPU": 2})
    steps = [step(resident=True, execution={"device": device})] * 2
    assert site.start(steps) == [] and site.asked("GPU") == 2
    assert site.placement.refusal(Execution(device=device)) is None
    site.nodes |= {"gpu": {"CPU": 4, "GPU": 1}}
    assert [allocation.host.node.id for allocation in site.start(steps)] == ["gpu"]


def test_named_resources_pick_the_type_of_a_new_node_and_are_not_used_up():
    site = Site(types=[{"CPU": 9}, {"CPU": 4, "ssd": 2}], head={"CPU": 2, "ssd": 1})
    steps = [step(execution={"resources": {"ssd": 2}})] * 8
    assert site.start(steps) == []
    assert [request.extra for request, _ in site.pending.values()] == [(("ssd", 2),)] * 2
    site.nodes |= {"a": {"CPU": 4, "ssd": 2}}
    assert [allocation.node.id for allocation in site.start(steps)] == ["a"] * 4


def test_a_node_that_keeps_losing_steps_is_avoided_for_a_while():
    site = Site(a={"CPU": 1})
    for _ in range(2):
        [allocation] = site.start([step()])
        site.end()
        site.placement.record(allocation, lost=True, now=site.now)
    assert site.start([step()]) == []
    assert site.wait(3, [step()])


def test_what_a_dead_node_held_is_given_back():
    site = Site(a={"CPU": 0}, b={"CPU": 1, "GPU": 1})
    site.start([step()])
    del site.nodes["b"]
    site.round()
    assert not site.granted


@pytest.mark.parametrize("types", [[], [{"CPU": 64}]])
@pytest.mark.parametrize(
    "execution", [{"device": "cuda"}, {"resources": {"A100": 1}}, {"device": "cuda", "resources": {"ssd": 1}}]
)
def test_what_no_single_node_has_or_will_have_is_refused(execution, types):
    site = Site(types=types, a={"CPU": 2, "ssd": 1}, **({"b": {"CPU": 2, "GPU": 1}} if len(execution) > 1 else {}))
    site.round()
    assert site.placement.refusal(Execution(**execution)).startswith("No node")
    assert site.placement.refusal(Execution()) is None


steps = st.builds(
    step,
    st.sampled_from([None, *"abc"]),
    st.sampled_from([None, {"device": "cpu"}, {"resources": {"ssd": 1}}]),
    resident=st.booleans(),
    large=st.booleans(),
    threads=st.integers(1, 4),
)


@given(
    gpus=st.integers(0, 2),
    share=st.sampled_from([1, 0.5, 0.25]),
    contended=st.sets(st.sampled_from(["CPU", "GPU"])),
    campaigns=st.lists(st.lists(steps, max_size=12), max_size=3),
)
@example(gpus=0, share=1, contended={"CPU"}, campaigns=[[step(), step(threads=3)]])
def test_every_step_starts_in_the_end_and_only_on_what_ray_has_granted(gpus, share, contended, campaigns):
    site = Site(share, a={"CPU": 2}, b={"CPU": 3, "ssd": 1, **({"GPU": gpus} if gpus else {})})
    site.placement.contended, campaigns = contended, [list(each) for each in campaigns]
    while any(campaigns):
        site.start(*campaigns)
        assert site.running or site.wait(2 * LINGER_SECONDS, *campaigns), "a deadlock"
        for node in site.placement.nodes.values():
            assert sum(each.cpus for each in site.running if each.node is node) <= site.held("CPU", node.id) + 1e-6
            assert len(node.gpu_hosts) * share == site.held("GPU", node.id)
            for host in node.hosts:
                users = [allocation for allocation in site.running if allocation.host is host]
                shared = host.gpu_group and not any(allocation.beside for allocation in users)
                assert len(users) <= (TASKS_PER_GPU_HOST if shared else 1)
        site.end(site.running[0])
    site.end()
    site.round(seconds=1000)
    site.round(seconds=1000)
    assert not site.granted and not site.pending

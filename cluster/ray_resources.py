"""Ray's side of scheduling: its placement groups, what other jobs wait for, and the nodes that can be added."""

import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup
from ruamel.yaml import YAML

from quintain.cluster.placement import Request, Resources, offers
from quintain.core.work import Json

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class RayGroups:
    """The placement groups of the actor that this runs in."""

    def __init__(self, on_ready: Callable[[PlacementGroup], None]) -> None:
        self._on_ready = on_ready
        context = ray.get_runtime_context()
        self._prefix = f"quintain-{context.get_actor_id()}-"
        # Ray frees an actor's groups when it is dead for good, but not when it restarts.
        for identity, found in ray.util.placement_group_table().items():
            if found["name"].startswith(self._prefix) and found["state"] != "REMOVED":
                self.remove(PlacementGroup(ray.PlacementGroupID.from_hex(identity)))

    def create(self, request: Request, near: str | None) -> PlacementGroup:
        bundle = {name: amount for name, amount in request.extra if amount}
        bundle[request.resource] = max(request.amount, bundle.get(request.resource, 0))
        selector = {"ray.io/node-id": f"in({','.join(sorted(request.nodes))})"}
        group: PlacementGroup = ray.util.placement_group(
            [bundle],
            "STRICT_PACK",
            name=self._prefix + secrets.token_hex(8),
            bundle_label_selector=[selector if request.nodes else {}],
            _soft_target_node_id=near,
        )
        group.ready().future().add_done_callback(lambda _: self._on_ready(group))
        return group

    def remove(self, group: PlacementGroup) -> None:
        ray.util.remove_placement_group(group)

    @staticmethod
    def node_of(group: PlacementGroup) -> str | None:
        found = ray.util.placement_group_table(group)
        return found["bundles_to_node_id"][0] if found["state"] == "CREATED" else None

    def contended(self, nodes: Iterable[Resources]) -> set[str]:
        """The resources that other jobs wait for, and that one of these nodes could give them."""
        state = get_cluster_resource_state(internal_kv_get_gcs_client())
        waiting = [dict(each.request.resources_bundle) for each in state.pending_resource_requests if each.count]
        for group in state.placement_group_load.placement_group_data:
            if not group.name.startswith(self._prefix):
                waiting += [dict(bundle.unit_resources) for bundle in group.bundles]
        kinds = list(nodes)
        return {name for wanted in waiting if any(offers(kind, wanted) for kind in kinds) for name in wanted}


def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def node_types() -> list[Resources]:
    """The resources of each type of node that the autoscaler can add. Call it on the head node.

    Ray does not publish them, so they are read where the autoscaler reads them.
    """
    config = _kuberay_config() if "RAY_CLUSTER_NAME" in os.environ and _POD_NAMESPACE.exists() else _monitor_config()
    most = config.get("max_workers", 1)
    return [
        kind.get("resources") or {}
        for name, kind in config.get("available_node_types", {}).items()
        if most and kind.get("max_workers", 0 if name == config.get("head_node_type") else most)
    ]


def _monitor_config() -> Json:
    """The file that was given to `ray start --autoscaling-config`, as `ray up` does."""
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words = process.info["cmdline"] or ()
        for word in words if ours in words else ():
            if word.startswith("--autoscaling-config="):
                path = Path(process.info["cwd"] or "") / Path(word.partition("=")[2]).expanduser()
                return dict(YAML(typ="safe").load(path))
    return {}


def _kuberay_config() -> Json:
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    client: Any = node_provider.KubernetesHttpApiClient(_POD_NAMESPACE.read_text().strip())
    cluster = client.get(f"rayclusters/{os.environ['RAY_CLUSTER_NAME']}")
    scales = cluster["spec"].get("enableInTreeAutoscaling")
    return dict(autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)) if scales else {}

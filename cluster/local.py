"""Starting Ray on this machine so that it listens on loopback only and contacts nobody."""

import logging
import os
import secrets
from pathlib import Path

_SLOT_BYTES = 3 * 2**29  # A host and a task, each with torch imported.


def isolate(token: Path) -> None:
    """Set up this process and its children for a private cluster. Call it before anything imports Ray."""
    token.unlink(missing_ok=True)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    for inherited in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"):
        os.environ.pop(inherited, None)
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Makes the node's address 127.0.0.1, on Linux too.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(token),
        RAY_worker_niceness="0",
        RAY_kill_idle_workers_interval_ms="0",  # A new worker spends seconds importing torch.
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )
    import ray._private.node

    # The API server asks cloud metadata addresses where it is, even with the dashboard and statistics off.
    ray._private.node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def default_slots() -> int:
    """One for each CPU that this process's affinity and cgroup allow it, as far as the cgroup's memory goes."""
    import joblib
    from ray._common.utils import get_system_memory

    return int(min(joblib.cpu_count(), max(1, get_system_memory() // _SLOT_BYTES)))


def start(scratch: str, workers: int | None) -> None:
    """`scratch` holds Unix sockets, so its path must be at most 36 bytes long.

    Each worker that starts opens Ray's folders to everybody, so they go inside `scratch`, which stays private.
    """
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=workers or default_slots(),
        object_store_memory=2**30,
        logging_level=logging.WARNING,
        _temp_dir=f"{scratch}/ray",
        _system_config={"max_direct_call_object_size": 2**21},
    )

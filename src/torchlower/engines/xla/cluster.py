"""The devices that XLA runs on, in this process alone or in all those that `torchrun` started."""

import contextlib
import datetime
import functools
import ipaddress
import os
import socket
from collections.abc import Iterator
from typing import Any

import jax
import torch
from jax._src import distributed as jax_distributed
from jax.extend import backend as jax_backend
from jaxlib import _jax, xla_client

from torchlower.errors import LoweringError

_HEARTBEAT_SECONDS = 30  # a process that is silent for so long counts as dead, and the others end
_JOIN_SECONDS = 300
_STARTED_IN: list[int] = []  # the process that first used XLA


def refuse_forked_child() -> None:
    """XLA's threads do not survive a fork, and it would wait for them forever."""
    if not _STARTED_IN:
        _STARTED_IN.append(os.getpid())
    if _STARTED_IN[0] != os.getpid():
        remedy = "start the process with 'spawn', or use another engine"
        raise LoweringError(
            f"XLA cannot work in a process that was forked from one that had used it; {remedy}", "engine"
        )


@functools.cache
def own_cpu_devices(count: int) -> list[Any]:
    """They have a client of their own, so JAX's state and flags neither change nor matter."""
    return list(xla_client.make_cpu_client(asynchronous=count > 1, num_devices=count).devices())


def cuda_devices() -> list[Any]:
    try:
        with _default_variable("XLA_PYTHON_CLIENT_PREALLOCATE", "false"):  # or XLA takes most of PyTorch's memory
            return list(jax_backend.get_backend("cuda").devices())
    except RuntimeError as error:
        raise ImportError(f'CUDA tensors need XLA\'s CUDA plug-in: pip install "jax[cuda13]" ({error})') from error


@contextlib.contextmanager
def _default_variable(name: str, value: str) -> Iterator[None]:
    was_set = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not was_set:
            del os.environ[name]


def process_count() -> int:
    if jax.distributed.is_initialized():
        return int(jax_distributed.global_state.num_processes)
    return int(os.environ.get("WORLD_SIZE", "1"))


def mesh_devices(count: int, kind: str) -> list[Any]:
    """An equal number from each process, in the order of their ranks."""
    processes = process_count()
    if count % processes:
        raise LoweringError(f"the mesh's {count} devices do not divide among {processes} processes", "options")
    each = count // processes
    if processes == 1 and kind == "cpu":
        return own_cpu_devices(count)
    if processes > 1 and not jax.distributed.is_initialized():
        _join(each, kind)
    devices = cuda_devices() if kind == "cuda" else jax_backend.get_backend("cpu").devices()
    chosen = [d for rank in range(processes) for d in [d for d in devices if d.process_index == rank][:each]]
    if len(chosen) < count:
        has = f"only {len(devices)} {kind} devices in {processes} processes"
        raise LoweringError(f"the mesh needs {count} devices, but XLA has {has}", "options")
    return chosen


def _join(devices_each: int, kind: str) -> None:
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise LoweringError(f"WORLD_SIZE is set, but not {', '.join(missing)}; start with torchrun", "options")
    host, first = os.environ["MASTER_ADDR"], int(os.environ.get("LOCAL_RANK", "0")) * devices_each
    family, *_, (address, *_) = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    loopback = str(address) if ipaddress.ip_address(address).is_loopback else None
    try:
        jax_backend.register_backend_factory("cpu", functools.partial(_cpu_client, devices_each, loopback))
    except RuntimeError as error:
        raise LoweringError("JAX was used before the processes joined; shard first", "options") from error
    # torchrun's own store holds MASTER_PORT, so the first process picks another port and announces it there.
    timeout = datetime.timedelta(seconds=_JOIN_SECONDS)
    store, rank, processes = next(torch.distributed.rendezvous("env://", timeout=timeout))
    key = f"torchlower/port/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    if rank == 0:
        with socket.create_server((loopback or "", 0), family=family) as probe:
            port = probe.getsockname()[1]
        store.set(key, str(port))
    coordinator = f"{f'[{address}]' if family == socket.AF_INET6 else address}:{int(store.get(key))}"
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow the signal that torchrun stops us with
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        list(range(first, first + devices_each)) if kind == "cuda" else None,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        coordinator_bind_address=coordinator if loopback else None,
    )


def _cpu_client(count: int, hostname: str | None) -> Any:
    state = jax_distributed.global_state
    collectives = _jax.make_gloo_tcp_collectives(state.client, hostname, os.environ.get("GLOO_SOCKET_IFNAME"))
    return xla_client.make_cpu_client(
        distributed_client=state.client,
        node_id=state.process_id,
        num_nodes=state.num_processes,
        collectives=collectives,
        num_devices=count,
    )

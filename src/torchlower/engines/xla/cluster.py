"""The devices that XLA runs on, in this process alone or in all those that `torchrun` started."""

import contextlib
import datetime
import functools
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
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


def cuda_devices(only: Sequence[int] | None = None) -> list[Any]:
    """`only` limits the GPUs that XLA opens, if it has opened none yet and nothing else has limited them."""
    if only is not None and jax.config.values["jax_cuda_visible_devices"] == "all":
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, only)))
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
    # torchrun's own store holds MASTER_PORT, so the first process picks another port and announces it there.
    timeout = datetime.timedelta(seconds=_JOIN_SECONDS)
    store, rank, processes = next(torch.distributed.rendezvous("env://", timeout=timeout))
    store = torch.distributed.PrefixStore(f"torchlower/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    store.set(f"master/{rank}", str(address))
    seen = [store.get(f"master/{each}").decode() for each in range(processes)]
    # Debian resolves a host's own name to 127.0.1.1, so only the other hosts know where the master is.
    outside = [each for each in seen if not ipaddress.ip_address(each).is_loopback]
    master = outside[0] if outside and ipaddress.ip_address(address).is_loopback else str(address)
    try:
        jax_backend.register_backend_factory("cpu", functools.partial(_cpu_client, devices_each, _own_address(master)))
    except RuntimeError as error:
        raise LoweringError("JAX was used before the processes joined; shard first", "options") from error
    if rank == 0:
        with socket.create_server(("" if outside else master, 0), family=family) as probe:
            store.set("port", str(probe.getsockname()[1]))
    coordinator = f"{f'[{master}]' if ':' in master else master}:{int(store.get('port'))}"
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow the signal that torchrun stops us with
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        list(range(first, first + devices_each)) if kind == "cuda" else None,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        coordinator_bind_address=None if outside else coordinator,
    )


def _own_address(master: str) -> str:
    """That of the interface which leads to the master. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in master else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, int(os.environ["MASTER_PORT"])))
        return str(probe.getsockname()[0])


def _cpu_client(count: int, address: str) -> Any:
    state = jax_distributed.global_state
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    collectives = _jax.make_gloo_tcp_collectives(state.client, None if interface else address, interface)
    return xla_client.make_cpu_client(
        distributed_client=state.client,
        node_id=state.process_id,
        num_nodes=state.num_processes,
        collectives=collectives,
        num_devices=count,
    )

"""What XLA's partitioner makes of a module, found by compiling it for devices that need not exist."""

import math
import re
from collections import Counter

from torchlower.engines.engine import Code, Plan
from torchlower.engines.xla import cluster
from torchlower.engines.xla.compiling import compile_text, mesh_options

_COLLECTIVE = re.compile(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
_OPTIONS = {
    "xla_backend_optimization_level": 0,  # the code is never run
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def plan(code: Code) -> Plan:
    devices = cluster.own_cpu_devices(math.prod(size for _, size in code.partitioning.mesh) if code.partitioning else 1)
    loaded = compile_text(
        code.text, code.entry, [x.shape for x in code.arguments], code.donated, devices, _OPTIONS | mesh_options(code)
    )
    memory, collectives = loaded.get_compiled_memory_stats(), _COLLECTIVE.findall(loaded.hlo_modules()[0].to_string())
    return Plan(
        len(devices),
        memory.argument_size_in_bytes,
        memory.output_size_in_bytes - memory.alias_size_in_bytes,
        memory.temp_size_in_bytes,
        dict(sorted(Counter(collectives).items())),
    )

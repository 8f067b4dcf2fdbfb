"""Teaches torchlower a user's operators, modules, engines and targets.

A registration holds for the whole process; the last one wins.
"""

import types

from torchlower.engines.engine import Code, Engine, Job
from torchlower.engines.short_form import engine
from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.registration import composite, custom_call, decomposition, rule
from torchlower.ir import DType, Graph, Node, TensorType, Trait, Value
from torchlower.ir import ops as _all_ops
from torchlower.ir.interpreter import interpret
from torchlower.passes.pipeline import Pass
from torchlower.targets.target import Target, target

__all__ = [
    "Code",
    "DType",
    "Engine",
    "Graph",
    "Job",
    "Node",
    "Pass",
    "Target",
    "TensorType",
    "Trait",
    "UnsupportedError",
    "Value",
    "composite",
    "custom_call",
    "decomposition",
    "engine",
    "interpret",
    "ops",
    "rule",
    "target",
]

_PUBLIC_OPS = """
    exp expm1 log log1p sqrt rsqrt sin cos tanh logistic erf floor ceil maximum minimum eq ne where
    convert full arange reshape transpose broadcast_to concatenate take reduce_sum reduce_max reduce_min mean
"""
ops = types.SimpleNamespace(**{name: getattr(_all_ops, name) for name in _PUBLIC_OPS.split()})

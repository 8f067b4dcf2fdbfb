"""Turns what the user said into compile options, and refuses what is wrong before anything is traced."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils import _pytree as pytree

import torchlower.frontends.torch_dialect.targets  # noqa: F401  (it registers them)
from torchlower.driver.rounding import check_quantize
from torchlower.engines.engine import EAGER, default_engine, engine_class, get_engine
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.operators import resolve
from torchlower.options import IR, TEXT_OPTIONS, CompileOptions
from torchlower.targets.target import TARGETS, get_target


def options_to_lower(
    target: Any, *, keep: Iterable[Any] | None = (), sharded: bool = False, **others: Any
) -> CompileOptions:
    dialect = get_target(target)
    if sharded and not dialect.shards:
        raise _cannot_shard(dialect.name)
    options = CompileOptions(target=dialect.name, keep=resolve(keep or ()), **others)
    check_text_options(options)
    if sharded and options.named_parameters:
        raise LoweringError(f"{TEXT_OPTIONS['named_parameters']} cannot be combined with sharding", "options")
    return options


def check_text_options(options: CompileOptions) -> None:
    for name, spelling in TEXT_OPTIONS.items():
        if getattr(options, name) and name not in get_target(options.target).text_options:
            others = ", ".join(each.name for each in TARGETS.loaded().values() if name in each.text_options)
            raise LoweringError(f"the target '{options.target}' does not take {spelling}; {others} do", "options")


def options_to_run(
    engine: str | None,
    *,
    target: Any = None,
    examples: Any = (),
    keep: Iterable[Any] | None = (),
    engine_options: Mapping[str, Any] | None = None,
    fallback: str | None = None,
    sharded: bool = False,
    **others: Any,
) -> CompileOptions:
    """With no target, the program is tuned for the engine. `examples` show the device, where no engine is named."""
    check_quantize(others.get("quantize"))
    if others.get("quantize") and sharded:
        raise LoweringError("quantize cannot be combined with sharding", "options")
    dialect = None if target is None else get_target(target).name
    if engine is None:
        on_gpu = any(getattr(leaf, "is_cuda", False) for leaf in pytree.tree_leaves(examples))
        device_type = "cuda" if on_gpu else "cpu"
        engine = default_engine(target=dialect, device_type=device_type, sharded=sharded, options=engine_options or ())
    chosen = get_engine(engine, engine_options)
    if fallback not in (None, EAGER):
        get_engine(str(fallback))
    if sharded and not chosen.shards:
        raise _cannot_shard(f"the engine '{engine}'")
    if fallback and dialect:
        raise LoweringError("a target's module runs whole on one engine, so it cannot have a fallback", "options")
    if sharded and fallback:
        raise LoweringError("a sharded program runs on one engine, so it cannot have a fallback", "options")
    return CompileOptions(
        target=dialect or own_target(engine),
        engine=engine,
        engine_options=engine_options,
        fallback=fallback,
        tuned=dialect is None,
        keep=resolve(keep or ()),
        **others,
    )


def own_target(engine: str) -> str:
    name = engine_class(engine).targets[0]
    return IR if name == IR else get_target(name).name


def whole_operators(options: CompileOptions) -> frozenset[Any]:
    """Those that the user or the engine has named, and that a trace must therefore not split."""
    supported = engine_class(options.engine).supports if options.engine and options.tuned else None
    return options.keep | resolve(supported or ())


def _cannot_shard(subject: str) -> LoweringError:
    return LoweringError(f"only StableHLO on XLA can be sharded, and this is {subject}", "options")


def has_f64(options: CompileOptions) -> bool:
    return options.target == IR or get_target(options.target).has_f64

"""The one place that decides which operators are decomposed, for each consumer of the ATen graph.

The user's decompositions come first. Then an operator that the consumer does not take gets the decomposition in our
table, or else PyTorch's.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from torchlower.frontends.pytorch.capture.decompose import Policy, composite_parts, core_decompositions
from torchlower.frontends.pytorch.capture.graphs import aten, walk
from torchlower.frontends.pytorch.capture.operators import resolve
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.rules import attention_in_aten
from torchlower.frontends.pytorch.rules.registry import DECOMPOSITIONS, has_rule
from torchlower.frontends.torch_dialect.contract import is_in_contract
from torchlower.frontends.torch_dialect.expansions import EXPANSIONS
from torchlower.frontends.torch_dialect.flex_attention import without_flex_attention
from torchlower.frontends.torch_dialect.normalizations import NORMALIZATIONS
from torchlower.options import CompileOptions, Decompositions


@functools.cache
def default_table() -> Decompositions:
    """What the target `raw` applies: PyTorch's decompositions to its core operators, with ours for attention."""
    table = core_decompositions()
    table[aten._scaled_dot_product_flash_attention_for_cpu.default] = attention_in_aten.flash_attention
    table[aten.scaled_dot_product_attention.default] = attention_in_aten.attention
    return table


def with_table(options: CompileOptions, table: Decompositions | None) -> CompileOptions:
    """The options with `table` in place of the default table, which `None` stands for."""
    if not table:
        return replace(options, table=None if table is None else {})
    default, given = default_table(), _by_overload(table)
    shared = {key: function for key, function in given.items() if function is default.get(key)}
    own = {key: function for key, function in given.items() if key not in shared}
    return replace(options, decompositions=own, table=None if default.keys() <= given.keys() else shared)


def for_rules(program: Program, options: CompileOptions) -> Program:
    """Leaves operators that have a rule. Any other carries a refusal, and a kept one its expansion."""
    if options.table:
        program, options = for_raw(program, options), replace(options, decompositions=None)

    def is_legal(node: fx.Node) -> bool:
        return has_rule(node) and not _hides(node, options.keep)

    own = _by_overload(options.decompositions)
    return program.decomposed(Policy(is_legal, own, options.keep, expand_kept=True, fallbacks=DECOMPOSITIONS))


def for_raw(program: Program, options: CompileOptions) -> Program:
    """An entry of the default table is passed over where it fails, as it may for dynamic sizes."""
    table = default_table() if options.table is None else options.table
    program, own = without_flex_attention(program), _by_overload(options.decompositions)
    return _leniently(program, Policy(lambda node: node.target not in table, own, options.keep, fallbacks=table))


def for_contract(program: Program, options: CompileOptions) -> Program:
    """The default table is not needed here, since whatever the contract lacks is decomposed."""
    program = for_raw(program, replace(options, table=options.table or {}))
    fallbacks = DECOMPOSITIONS | EXPANSIONS
    return _leniently(program, Policy(is_in_contract, NORMALIZATIONS, options.keep, fallbacks=fallbacks))


def for_partitioning(program: Program, options: CompileOptions) -> Program:
    """Brings out the kept operators, and leaves all others as the user wrote them."""
    own = _by_overload(options.decompositions)
    return _leniently(program, Policy(lambda node: not _hides(node, options.keep), own, options.keep))


def _hides(node: fx.Node, kept: frozenset[Any]) -> bool:
    """`conv2d`, say, is only a name for the `convolution` that the user wants to see."""
    return bool(kept) and node.target not in kept and not kept.isdisjoint(composite_parts(node))


def _by_overload(decompositions: Decompositions | None) -> dict[Any, Callable[..., Any]]:
    return {overload: function for key, function in (decompositions or {}).items() for overload in resolve([key])}


def _leniently(program: Program, policy: Policy) -> Program:
    """For a consumer to which an operator that cannot be decomposed is still valid."""
    program = program.decomposed(policy)
    for node in walk(program.graph):
        node.meta.pop("refusal", None)
    return program

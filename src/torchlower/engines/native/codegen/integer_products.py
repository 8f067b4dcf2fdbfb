"""Sums of products of the bytes or halves that lie side by side in each 32-bit lane."""

from dataclasses import dataclass
from typing import Literal

from torchlower.engines.native.codegen.language import I32, U8, Val, alike, current, declared, literal, select
from torchlower.engines.native.processor import Processor
from torchlower.ir import DType

I8, I16 = DType.I8, DType.I16
_SIGN = {16: "ssse3.psign.b.128", 32: "avx2.psign.b"}  # by the bytes of a vector
_BYTE_PAIRS = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_HALF_PAIRS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


def _instruction(name: str, like: Val, *operands: Val) -> Val:
    return current().effect(declared(f"llvm.{name}", like.type, operands), like.dtype, like.lanes)


def dot_bytes(left: Val, right: Val, total: Val) -> Val:
    """By the processor's own instruction, which takes `left` as its `byte_factor`, and `right` as signed."""
    left, right = (x.split(I8) for x in alike(left, right, lanes=total.lanes))
    if current().processor.architecture == "aarch64":
        return _instruction("aarch64.neon.sdot.v4i32.v16i8", total, total, left, right)
    return _instruction(f"x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, left, right)


def dot_halves(left: Val, right: Val, total: Val) -> Val:
    left, right = alike(left, right, lanes=total.lanes)
    if current().processor.architecture == "x86_64":
        return total + _instruction(f"x86.{_HALF_PAIRS[4 * total.lanes]}", total, left.split(I16), right.split(I16))
    return total + ((left << 16) >> 16) * ((right << 16) >> 16) + (left >> 16) * (right >> 16)


def _pairs_of_bytes(small: Val, signed: Val) -> Val:
    """In lanes of 16 bits. The bytes of `small` are at most 127, so that no sum overflows."""
    halves = [x.split(I16) for x in (small, signed)]
    if "ssse3" in current().processor.features:
        return _instruction(f"x86.{_BYTE_PAIRS[4 * small.lanes]}", halves[0], small.split(I8), signed.split(I8))
    return (halves[0] & 255) * ((halves[1] << 8) >> 8) + (halves[0] >> 8) * (halves[1] >> 8)


def _with_signs_of(x: Val, signs: Val) -> Val:
    x, signs = x.split(I8), signs.split(I8)
    if "ssse3" in current().processor.features and x.lanes in _SIGN:
        return _instruction(f"x86.{_SIGN[x.lanes]}", x, x, signs).split(I32)
    return select(signs < 0, -x, x).split(I32)


def nibbles(packed: Val, upper: bool) -> Val:
    """One of each byte's two."""
    return ((packed.split(U8) >> 4) if upper else (packed.split(U8) & 15)).split(I32)


@dataclass(frozen=True)
class GroupSum:
    """How 32 weights of `bits` bits and as many signed bytes are multiplied and summed. No factor is -128.

    The weights are stored with `offset` added, and the `correction` of a group of bytes takes that off again.
    """

    bits: int
    method: Literal["unsigned dot", "signed dot", "pairs"]

    @staticmethod
    def on(processor: Processor, bits: int) -> "GroupSum":
        factor = processor.byte_factor
        return GroupSum(bits, "pairs" if factor is None else "unsigned dot" if factor is U8 else "signed dot")

    @property
    def offset(self) -> int:
        return 8 if self.bits == 4 else 128 if self.method == "unsigned dot" else 0

    @property
    def _is_in_halves(self) -> bool:
        return self.method == "pairs" and self.bits == 4

    def start(self, correction: Val, lanes: int) -> Val:
        return literal(0, I16, 2 * lanes) if self._is_in_halves else correction.splat(lanes)

    def add(self, total: Val, weights: Val, left: Val) -> Val:
        left = left.splat(weights.lanes)
        if self.method != "pairs":
            return dot_bytes(weights, left, total)
        if self._is_in_halves:
            return total + _pairs_of_bytes(weights, left)
        return _widened(_pairs_of_bytes(_with_signs_of(weights, weights), _with_signs_of(left, weights)), total)

    def finish(self, total: Val, correction: Val) -> Val:
        return _widened(total, correction.splat(total.lanes // 2)) if self._is_in_halves else total


def _widened(halves: Val, total: Val) -> Val:
    return dot_halves(halves.split(I32), literal(0x00010001, I32), total)

"""Branches and loops over tensors, as the blocks of a function.

IREE mixes up the sizes and buffers that an `scf` operation carries, but not those that a branch passes to a block.
"""

from collections.abc import Callable, Sequence

from torchlower.targets.linalg.scalars import ScalarWriter, Step
from torchlower.targets.writer import SSA, declared, listed, types_of


class BlockWriter(ScalarWriter):
    def _label(self) -> str:
        return f"^bb{next(self._numbers)}"

    def _enter(self, label: str, types: Sequence[str] = ()) -> list[SSA]:
        arguments = [self.fresh(type) for type in types]
        self.text.extend(["  " * (self._depth - 1), label, f"({declared(arguments)}):\n" if arguments else ":\n"])
        return arguments

    def _jump(self, label: str, values: Sequence[SSA]) -> None:
        self.statement(f"cf.br {label}", f"({listed(values)} : {types_of(values)})" if values else "")

    def _arm(self, label: str, step: Callable[[], Sequence[SSA]], successor: str) -> None:
        self._enter(label)
        with self.scope():
            self._jump(successor, step())

    def branch(self, condition: SSA, types: Sequence[str], if_true: Step, if_false: Step) -> list[SSA]:
        first, second, after = self._label(), self._label(), self._label()
        self.statement(f"cf.cond_br {condition}, {first}, {second}")
        self._arm(first, if_true, after)
        self._arm(second, if_false, after)
        return self._enter(after, types)

    def count(self, start: SSA, stop: SSA, initial: Sequence[SSA], step: Step) -> list[SSA]:
        def advance(counter: SSA, *carried: SSA) -> list[SSA]:
            return [self.apply("arith.addi", counter, self.index(1)), *step(counter, *carried)]

        return self.loop([start, *initial], lambda counter, *_: self.compare("slt", counter, stop), advance)[1:]

    def loop(self, initial: Sequence[SSA], condition: Callable[..., SSA], step: Step) -> list[SSA]:
        head, body, after = self._label(), self._label(), self._label()
        self._jump(head, initial)
        carried = self._enter(head, [x.type for x in initial])
        with self.scope():
            self.statement(f"cf.cond_br {condition(*carried)}, {body}, {after}")
        self._arm(body, lambda: step(*carried), head)
        self._enter(after)
        return carried

    def one_at_run_time(self) -> SSA:
        """An index of 1 that a compiler does not fold, since it counts the rounds of a loop."""
        zero, one = self.index(0), self.index(1)

        def count_rounds() -> SSA:
            return self.loop(
                [zero], lambda n: self.compare("slt", n, one), lambda n: [self.apply("arith.addi", n, one)]
            )[0]

        return self.once("one at run time", count_rounds)

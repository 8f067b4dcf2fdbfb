"""A short way to write functions of the Torch dialect by hand."""

import re
from dataclasses import dataclass

_CONSTANTS = {bool: "bool", int: "int", float: "float", str: "str"}


def spelt(type):
    """`f32[?,2]` is a tensor, `int` a number, and `tensor<...>` or `i64` a builtin type."""
    if tensor := re.fullmatch(r"(\w+)(\[.*\])", type):
        return f"!torch.vtensor<{tensor[2]},{'!torch.' * type.startswith('q')}{tensor[1]}>"
    return f"!torch.{type}" if type in ("int", "float", "bool", "none", "str", "number") else type


@dataclass(frozen=True)
class Value:
    name: str
    type: str


class Function:
    def __init__(self, *types):
        self.arguments = [Value(f"%arg{i}", spelt(type)) for i, type in enumerate(types)]
        self.lines = []

    def line(self, text, *types):
        """One result for each type."""
        results = [Value(f"%v{len(self.lines)}_{i}", spelt(type)) for i, type in enumerate(types)]
        self.lines.append(f"{', '.join(each.name for each in results)} = " * bool(results) + text)
        return results[0] if len(results) == 1 else results

    def value(self, given):
        if isinstance(given, Value):
            return given
        if given is None:
            return self.line("torch.constant.none", "none")
        if isinstance(given, list):
            items = [self.value(item) for item in given]
            kind = items[0].type.removeprefix("!torch.").partition("<")[0] if items else "int"
            type = f"!torch.list<{kind}>"
            return self.line(f"torch.prim.ListConstruct {_names(items)} : ({_types(items)}) -> {type}", type)
        text = {bool: str(given).lower(), float: f"{given:e}" if isinstance(given, float) else "", str: f'"{given}"'}
        kind = given.__class__
        return self.line(f"torch.constant.{_CONSTANTS[kind]} {text.get(kind, given)}", _CONSTANTS[kind])

    def __call__(self, name, *operands, to=()):
        operands, types = [self.value(each) for each in operands], [to] if isinstance(to, str) else to
        arrow = f" -> {', '.join(map(spelt, types))}" * bool(types)
        name = name if name.startswith(("prim", "quantized_")) else f"aten.{name}"
        return self.line(f"torch.{name} {_names(operands)} : {_types(operands)}{arrow}", *types)

    def returning(self, *results):
        results = [self.value(each) for each in results]
        arguments = ", ".join(f"{each.name}: {each.type}" for each in self.arguments)
        end = f"return {_names(results)} : {_types(results)}" if results else "return"
        return "\n".join([f"func.func @main({arguments}) -> ({_types(results)}) {{", *self.lines, end, "}"])


def single(name, types, *operands, to):
    """One operation on arguments of these types, and then on constants."""
    f = Function(*types.split())
    return f.returning(f(name, *f.arguments, *operands, to=to))


def _names(values):
    return ", ".join(each.name for each in values)


def _types(values):
    return ", ".join(each.type for each in values)

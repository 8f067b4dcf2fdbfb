"""Sends each custom call that has a handler to Python, as a function that the module imports."""

import re
from collections.abc import Callable
from typing import Any

import iree.runtime as hal

from torchlower.ir.handlers import HANDLERS
from torchlower.targets.attributes import read_attribute

_SYMBOL = r'@(?:"[^"]*"|[\w$.]+)'
_DECLARATION = re.compile(rf" *func\.func private ({_SYMBOL})(.*) attributes \{{torchlower\.custom_call = (.*)\}}\n")
_CALL = re.compile(rf"func\.call ({_SYMBOL})(\([^)]*\)(?: \{{torchlower\.attributes = (.*)\}})? : )")


class Imports:
    """`text` is the module with an import for each such call, since each has attributes of its own."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._calls: list[tuple[dict[str, Any], dict[str, Any]]] = []
        found = _DECLARATION.finditer(text) if HANDLERS else ()
        handled = {match[1]: match for match in found if read_attribute(match[3])["name"] in HANDLERS}
        declarations = dict.fromkeys(handled, "")

        def redirected(call: re.Match[str]) -> str:
            if call[1] not in handled:
                return call[0]
            name = f"@handlers.call{len(self._calls)}"
            self._calls.append((read_attribute(handled[call[1]][3]), read_attribute(call[3] or "{}")))
            declarations[call[1]] += f"  func.func private {name}{handled[call[1]][2]}\n"
            return f"func.call {name}{call[2]}"

        if handled:
            self.text = _DECLARATION.sub(lambda old: declarations.get(old[1], old[0]), _CALL.sub(redirected, text))

    def modules(self, memory: Any) -> list[Any]:
        """What a context must hold before the module. `memory` moves arrays to and from the device."""
        if not self._calls:
            return []
        interface = hal.PyModuleInterface("handlers", lambda _: None)
        for number, (callee, attributes) in enumerate(self._calls):
            convention = f"0{'r' * len(callee['operands']) or 'v'}_{'r' * len(callee['results'])}"
            interface.export(f"call{number}", convention, _import(callee, attributes, memory))
        return [interface.create()]


def _import(callee: dict[str, Any], attributes: dict[str, Any], memory: Any) -> Callable[..., Any]:
    def call(_: None, *references: Any) -> Any:
        views = [reference.deref(hal.HalBufferView) for reference in references]
        results = HANDLERS[callee["name"]](list(map(memory.download, views, callee["operands"])), attributes)
        made = [memory.upload(result, borrow=False).ref for result in results]
        return made[0] if len(made) == 1 else made

    return call

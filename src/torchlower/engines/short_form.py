"""An engine from one function."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from torchlower.engines.engine import Code, Engine
from torchlower.errors import ArgumentError
from torchlower.ir import Graph

Load = TypeVar("Load", bound=Callable[..., Any])


def engine(
    name: str,
    *,
    target: Any = "stablehlo",
    supports: Collection[Any] | None = None,
    composites: Collection[str] = (),
    passes: Sequence[Callable[[Graph], Graph]] = (),
    dynamic_shapes: bool = False,
    external_weights: bool = False,
) -> Callable[[Load], Load]:
    """Registers `load(text)`, which gives a function from NumPy arrays to a list of them.

    With `target="ir"` it takes the graph in place of text, and with `external_weights` a list of arrays after that.
    The user's `engine_options` are its keywords. The other arguments mean what the attributes of `Engine` do.
    """
    if not isinstance(name, str):
        raise ArgumentError(f'an engine needs a name, as in @extend.engine("mine"), but got {name!r}')
    attributes = {
        "name": name,
        "targets": (getattr(target, "value", target),),
        "supports": supports,
        "composites": composites,
        "passes": tuple(passes),
        "dynamic_shapes": dynamic_shapes,
        "external_weights": external_weights,
    }

    def register(function: Load) -> Load:
        type(name, (_FunctionEngine,), {**attributes, "function": staticmethod(function)})
        return function

    return register


class _FunctionEngine(Engine):
    function: Callable[..., Any]

    def __init__(self, **options: Any) -> None:
        self._options = options

    def load(self, code: Code) -> Callable[..., Sequence[Any]]:
        weights = [list(code.weights)] if self.external_weights else []
        return self.function(code.graph or code.text, *weights, **self._options)

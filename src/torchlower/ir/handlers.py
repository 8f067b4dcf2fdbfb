"""The functions that users give for their custom calls, so that an engine can run a module that holds one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Handler: TypeAlias = Callable[[Sequence[np.ndarray], Mapping[str, Any]], list[np.ndarray]]

HANDLERS: dict[str, Handler] = {}  # by the name of the call; each takes its operands and its attributes

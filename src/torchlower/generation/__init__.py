"""`torchlower.generator`. Transformers is imported only when it is called."""

import importlib
from collections.abc import Mapping
from typing import Any

from torchlower.driver.options import options_to_run
from torchlower.errors import needs_extra


def generator(model: Any, quantize: str | None = None, *, engine_options: Mapping[str, Any] | None = None) -> Any:
    """Stands in for a model of Transformers that can generate. It compiles at its first call."""
    options = options_to_run("native", engine_options=engine_options, quantize=quantize, check_indices=True)
    with needs_extra("hf", "generation"):
        module = importlib.import_module(f"{__name__}.stand_in")
    return module.stand_in_for(model, options)

"""Writes each stage of a compile to the folder that `TORCHLOWER_DUMP` names."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path


def dump(stage: str, suffix: str, text: Callable[[], object]) -> None:
    """Files are numbered in the order of their stages. `text` is called only if there is a folder."""
    if not (name := os.environ.get("TORCHLOWER_DUMP")):
        return
    folder, label = Path(name).expanduser(), re.sub(r"[^\w.-]+", "_", stage).strip("_")[:100]
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{number:04}-{label}.{suffix}" for number in itertools.count(len(os.listdir(folder))))
    next(path for path in paths if not path.exists()).write_text(f"{text()}\n", encoding="utf-8")

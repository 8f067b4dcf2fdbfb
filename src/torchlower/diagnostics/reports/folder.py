"""Puts a report on disk, and says how to run it."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchlower.diagnostics.reports.script import FUNCTION, script
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.program import Program

SWITCH = "TORCHLOWER_REPORTS"

_HEADING = "The smallest graph that was found to fail in this way. Its tensors are made up.\n\n"


def is_enabled() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("0", "false", "no", "off")


def write_report(failing: Program, error: LoweringError, command: Sequence[str]) -> str:
    """The command line that reproduces the error. `command` is a subcommand and its options."""
    printable = "".join(letter if letter.isprintable() else "\n" for letter in str(error))
    source = script(failing.graph, _HEADING + printable)
    path = Path(tempfile.mkdtemp(prefix="torchlower-"), "failing.py")  # only its owner can enter the folder
    path.write_text(source, encoding="utf-8")
    words = [sys.executable, "-m", "torchlower", command[0], f"{path}:{FUNCTION}", *command[1:]]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

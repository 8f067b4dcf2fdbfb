"""The system's C compiler, which compiles the runtime and links it with the kernels."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torchlower.errors import LoweringError


class Toolchain:
    def __init__(self, architecture: str) -> None:
        """Refuses at once if it cannot link for that architecture."""
        given, native = os.environ.get("CC", "").strip(), architecture == os.uname().machine
        self._command = shlex.split(given or "cc")
        package = "gcc" if native else f"gcc-{architecture.replace('_', '-')}-linux-gnu"
        remedy = f"install one (on Debian or Ubuntu, apt install {package})"
        remedy += " or name it in CC" if native else f" and set CC={architecture}-linux-gnu-gcc"
        if (path := shutil.which(self._command[0])) is None:
            raise LoweringError(f"building needs a C compiler, and '{self._command[0]}' is not found; {remedy}", "link")
        self._command[0] = os.path.abspath(path)
        target = self._run(["-dumpmachine"]).strip()
        if not (target.startswith(architecture) and "linux" in target):
            reason = f"building needs a C compiler for {architecture} Linux, and '{path}' is for {target or 'nothing'}"
            raise LoweringError(f"{reason}; {remedy}", "link")

    def link(self, name: str, source: str, objects: Sequence[bytes], scratch: Path, folder: Path) -> None:
        """Writes the shared library and the object file."""
        parts = {"runtime.c": source.encode(), **{f"kernels{n}.o": code for n, code in enumerate(objects)}}
        for file, contents in parts.items():
            (scratch / file).write_bytes(contents)
        self._run(["-std=gnu11", "-O1", "-fPIC", "-c", "runtime.c", "-o", "runtime.o"], scratch)
        self._run(["-r", "-nostdlib", "runtime.o", *list(parts)[1:], "-o", "all.o"], scratch)
        options = ["-shared", "-s", f"-Wl,-soname,lib{name}.so,-z,noexecstack,--as-needed"]
        self._run([*options, "all.o", "-lm", "-pthread", "-o", "all.so"], scratch)
        (scratch / "all.o").rename(folder / f"{name}.o")
        (scratch / "all.so").rename(folder / f"lib{name}.so")

    def _run(self, arguments: Sequence[str], folder: Path | None = None) -> str:
        command = [*self._command, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            reason = f"the C compiler gave status {done.returncode}: {shlex.join(command)}\n{done.stderr[-2000:]}"
            raise LoweringError(reason.strip(), "link")
        return done.stdout

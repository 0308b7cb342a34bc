"""Runs the named parts of the benchmark, or all of them. It needs Linux, and an idle machine."""

import os
import sys
import tempfile
from pathlib import Path

os.environ["GRPC_VERBOSITY"] = "NONE"

from benchmarks import adapters, cost, faults, operations, profile, reading

PARTS = {
    "cost": cost.main,
    "adapters": adapters.main,
    "memory": adapters.memory,
    "operations": operations.main,
    "reading": reading.main,
    "profile": profile.main,
    "faults": faults.main,
}

for name in sys.argv[1:] or PARTS:
    if name not in PARTS:
        sys.exit(f"{name} is not one of {', '.join(PARTS)}")
    # Beside the project rather than in /tmp, which may be memory, where fsync costs nothing.
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        os.environ["RUNTRACE_SPOOL_DIR"] = str(Path(folder, "spool").absolute())
        PARTS[name](Path(folder).absolute())

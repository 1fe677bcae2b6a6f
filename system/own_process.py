"""Sets up a process that is mxtile's own, as the command's is and a Python program's is not."""

import os
import sys

from mxtile.system import signals, standard_streams


def set_up() -> None:
    standard_streams.install()
    signals.install()
    # Otherwise numpy's BLAS starts threads that spin beside our own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.platform == "win32":
        from mxtile.system.windows import process

        process.allow_long_paths()
        process.refuse_throttling()

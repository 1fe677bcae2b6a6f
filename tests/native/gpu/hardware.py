"""All that needs a real GPU: the parity suite, NVIDIA's sanitizers where they are installed, and the benchmark.

python -m tests.native.gpu.hardware
"""

import shutil
import subprocess
import sys
from pathlib import Path

from mxtile.native.gpu.backend import CudaBackend

HERE = Path(__file__).parent
PYTEST = (sys.executable, "-m", "pytest", "-q")
SANITIZED = "rings_that_wrap or uneven_links or more_tokens or crowded or in_splits or unfused"


def main():
    backend = CudaBackend()
    if obstacle := backend.obstacle():
        return f"The cuda back end cannot run here: {obstacle}"
    steps = [(*PYTEST, HERE, "-k", "cuda-sm")]
    if sanitizer := shutil.which("compute-sanitizer"):
        tests = (*PYTEST, HERE / "test_kernels.py", "-k", f"cuda-{backend.device.target.name} and ({SANITIZED})")
        steps += [(sanitizer, "--tool", tool, "--error-exitcode", "1", *tests) for tool in ("memcheck", "racecheck")]
    else:
        print("There is no compute-sanitizer, so its checks are left out")
    steps.append((sys.executable, "-m", "tests.native.gpu.benchmark"))
    return max(subprocess.run(step).returncode != 0 for step in steps)


if __name__ == "__main__":
    sys.exit(main())

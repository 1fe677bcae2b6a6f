"""All that needs a real GPU: the parity suite, NVIDIA's sanitizers where they are installed, and the benchmark.

python -m tests.native.gpu.hardware
"""

import shutil
import subprocess
import sys
from pathlib import Path

from mxtile.native.backends import BACKENDS
from mxtile.native.gpu.backend import GpuBackend

HERE = Path(__file__).parent
PYTEST = (sys.executable, "-m", "pytest", "-q")
SANITIZED = (
    "rings_that_wrap uneven_links more_tokens crowded in_splits unfused own_scales dropped overwrites wins_a_tie "
    "test_route ties_among wide_heads test_state_space test_convolution"
)


def steps_for(backend):
    steps = [(*PYTEST, HERE, "-k", " or ".join(f"hardware-{target.name}" for target in backend.targets))]
    if backend.name == "cuda" and (sanitizer := shutil.which("compute-sanitizer")):
        tests = (*PYTEST, HERE, "-k", f"hardware-{backend.device.target.name} and ({' or '.join(SANITIZED.split())})")
        steps += [(sanitizer, "--tool", tool, "--error-exitcode", "1", *tests) for tool in ("memcheck", "racecheck")]
    else:
        print(f"There is no compute-sanitizer for {backend.device.name}, so its checks are left out")
    return [*steps, (sys.executable, "-m", "tests.native.gpu.benchmark", "--backend", backend.name)]


def main():
    obstacles = {backend: backend.obstacle() for backend in BACKENDS if isinstance(backend, GpuBackend)}
    if all(obstacles.values()):
        return "\n".join(f"The {backend.name} back end cannot run here: {why}" for backend, why in obstacles.items())
    steps = [step for backend, obstacle in obstacles.items() if not obstacle for step in steps_for(backend)]
    return max([subprocess.run(step).returncode != 0 for step in steps])


if __name__ == "__main__":
    sys.exit(main())

"""The cache of experts under the sanitizers of the system's C compiler, on a file that reads unsteadily."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mxtile.native.build import SOURCE_ROOT
from mxtile.native.streaming.binding import SOURCES


@pytest.mark.foreign
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_random_requests(tmp_path, sanitizers):
    sources = [Path(__file__).with_name("stress.c"), *(path for path in SOURCES if path.suffix == ".c")]
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g", "-U_FORTIFY_SOURCE", "-pthread"]
    program = tmp_path / "stress"
    subprocess.run(
        ["cc", *flags, "-Dpread=unsteady_read", "-I", SOURCE_ROOT, *sources, "-lm", "-o", program], check=True
    )
    for seed in "123":
        # Older sanitizers cannot start where a new kernel spreads addresses widely.
        command = ["setarch", "--addr-no-randomize", program, tmp_path / "experts", seed]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        assert int(done.stdout.split()[0]) > 5000

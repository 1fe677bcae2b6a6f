"""Runs a command with an emulated GPU in the machine.

python -m tests.native.gpu TARGET eval model.gguf --backend cuda ...
"""

import sys

from mxtile.cli.main import execute
from mxtile.native import backends
from mxtile.native.gpu.targets import TARGETS
from tests.native.gpu.double import backends_with, double_for

name, *arguments = sys.argv[1:]
target = {one.name: one for one in TARGETS}[name]
backends.BACKENDS = backends_with(double_for(target, memory=16 << 30), target)
sys.exit(execute(arguments))

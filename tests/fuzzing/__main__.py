"""A long run: `python -m tests.fuzzing [FUZZER...] --seeds START STOP`. It prints each kind of finding once."""

import argparse
import faulthandler
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from mxtile.system.confinement import limited
from tests.conftest import shorten_benchmarks
from tests.fuzzing.fuzzers import FUZZERS, run_case
from tests.fuzzing.judge import Finding
from tests.fuzzing.originals import Originals

MEGABYTES = 3000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FUZZER", default=list(FUZZERS), help=", ".join(FUZZERS))
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 1000), metavar=("START", "STOP"))
    options = parser.parse_args()
    faulthandler.enable()
    shorten_benchmarks(pytest.MonkeyPatch())
    accepted, findings = Counter(), Counter()
    with limited(0, MEGABYTES), tempfile.TemporaryDirectory() as folder:  # Each case has its own time limit.
        originals = Originals(Path(folder))
        for seed in range(*options.seeds):
            for name in options.names:
                os.write(2, f"\r{name} {seed}".ljust(40).encode())  # What a crash leaves to go by.
                try:
                    accepted[name] += run_case(name, seed, originals)
                except Finding as finding:
                    findings[kind := str(re.findall(r'File ".*', str(finding))[-1:] or finding)] += 1
                    if findings[kind] == 1:
                        print(f"\n{name} {seed}: {finding}", flush=True)
    print(f"\nOf {len(range(*options.seeds))} cases each, these were accepted: {dict(accepted)}")
    print(f"{findings.total()} findings of {len(findings)} kinds")
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())

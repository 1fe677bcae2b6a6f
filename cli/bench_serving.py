"""What `mxtile bench --serve` adds: its tests, and the command that starts a server."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mxtile.cli.bench_lists import counts
from mxtile.cli.engine_options import ENGINE, STREAMING
from mxtile.cli.options import Words
from mxtile.formats.limits import CONTEXT, MOST_PARALLEL

if TYPE_CHECKING:
    from mxtile.runtime.benchmark.models import Setting
    from mxtile.runtime.benchmark.workloads import Workload


def served_tests(prompts: Words, generations: Words, clients: Words) -> list["Workload"]:
    from mxtile.runtime.benchmark.workloads import Workload

    return [
        Workload("serve", tokens, length, count)
        for length in counts(prompts, "512,4096", "-p", 1, CONTEXT.most)
        for tokens in counts(generations, "128", "-n", 2, CONTEXT.most)
        for count in counts(clients, "1,4,16", "--clients", 1, MOST_PARALLEL)
    ]


def server_command(path: Path, setting: "Setting", context: int, clients: int) -> list[str]:
    values = {ENGINE[name].flags: getattr(setting, name) for name in ENGINE if ENGINE[name].metavar}
    values |= {
        "--backend": setting.backend.name,
        "--spec": setting.speculation,
        "--port": 0,
        "-c": context,
        "--parallel": clients,
    }
    switches = ["--json", *["--cpu-moe"] * setting.cpu_moe]
    if streaming := setting.streaming:
        values |= {option.flags: getattr(streaming, name) for name, option in STREAMING.items() if option.metavar}
        switches += ["--moe-stream", "--overlap" if streaming.overlap else "--no-overlap"]
    given = [word for flags, value in values.items() if value is not None for word in (flags.split()[0], str(value))]
    return [sys.executable, "-P", "-m", "mxtile.cli", "serve", *given, *switches, "--", str(path)]

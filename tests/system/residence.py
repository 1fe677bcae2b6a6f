"""How much of a mapped file this process holds in memory, by Linux's account."""

import re
from pathlib import Path


def resident_kib(path):
    maps = Path("/proc/self/smaps").read_text()
    return int(re.search(rf"{re.escape(str(path))}\n.*?Rss: *(\d+)", maps, re.DOTALL)[1])

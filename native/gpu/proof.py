"""Which kernels have passed `make test-gpu` on which cards. A claim lapses when the kernels change."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mxtile.native.bundles import ONLY_EMULATED
from mxtile.native.gpu.targets import GpuTarget

KERNELS = Path(__file__).parent / "kernels"


class Claim(NamedTuple):
    card: str
    kernels: str
    """The `kernels_hash` of a source that compiles to the code that passed."""
    only_emulated: str = ""
    """The kernels which that source has besides."""


CLAIMS = {"sm_90": Claim("an H100", "bb001445053c", "those for Mamba2, sinks and the like")}
"""By the target whose own card it was."""


@cache
def _code(folder: Path) -> str:
    """The sources without their comments and their layout."""
    texts = (path.read_text("utf-8") for path in sorted(folder.rglob("*.[ch]")))
    return "\0".join(
        " ".join(re.findall(r"\w+|[^\s\\]", re.sub(r"(?m)(^|\s)//.*|/\*.*?\*/", "", text))) for text in texts
    )


def kernels_hash(target: GpuTarget) -> str:
    return hashlib.sha256(repr((target.architecture, target.defines, _code(KERNELS))).encode()).hexdigest()[:12]


def has_passed(target: GpuTarget) -> bool:
    return target.name in CLAIMS and CLAIMS[target.name].kernels == kernels_hash(target)


def proof_of(target: GpuTarget) -> str:
    if has_passed(target):
        card, kernels, others = CLAIMS[target.name]
        return (
            f"passed on {card} (the code that kernels {kernels} compile to)"
            + f", but {others} are only emulated" * bool(others)
        )
    return (
        f"only emulated since the kernels that passed on {CLAIMS[target.name].card}"
        if target.name in CLAIMS
        else ONLY_EMULATED
    )

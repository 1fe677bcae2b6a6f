"""All that a file's bytes depend on, in a form that can be compared between runs and between machines."""

import hashlib
import platform
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from mxtile.formats.gguf.writer import gguf_header
from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.progress import Progress
from mxtile.formats.rows import tensor_slices
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.recipes.parallel import Workers

PACKAGE = Path(__file__).parents[1]
LAYERS = ("recipes", "runtime", "native", "formats", "system")


def digest(parts: Iterable[bytes | memoryview]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part).digest())
    return whole.hexdigest()


def _code() -> str:
    """A digest of mxtile's source code. A version number would not tell two commits apart."""
    found = (path for layer in LAYERS for path in (PACKAGE / layer).rglob("*") if path.suffix in (".py", ".c", ".h"))
    return digest(path.read_bytes() for path in sorted(found))[:12]


@cache
def toolchain() -> dict[str, str]:
    """The versions and CPU features that affect floating-point rounding, and how numpy's sorts break ties."""
    build = np.show_config(mode="dicts")
    blas = build["Build Dependencies"]["blas"]
    kernels = {found.get("architecture") for found in threadpool_info() if found["version"] == blas.get("version")}
    extensions = build.get("SIMD Extensions", {}).get("found", ())
    return {
        "mxtile's code": _code(),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "numpy": np.__version__,
        "BLAS": " ".join(filter(None, (blas["name"], blas.get("version"), *sorted(filter(None, kernels))))),
        "the CPU": " ".join((best_cpu_target().name, *extensions)),
    }


def model_digest(model: ModelFile, workers: Workers, progress: Progress) -> str:
    """Hashes the model's metadata and weights. Paths and dates do not count, so a fresh download matches."""

    def of_rows(job: tuple[Tensor, tuple[int, int]]) -> tuple[str, bytes]:
        tensor, rows = job
        return tensor.name, tensor.header() + hashlib.sha256(np.ascontiguousarray(tensor.rows(*rows)).data).digest()

    tensors = list(model.tensors.values())
    whole = hashlib.sha256(gguf_header(model.metadata, tensors))
    jobs = ((t, rows) for t in tensors for rows in tensor_slices(t))
    for name, part in workers.map(of_rows, jobs):
        whole.update(part)
        progress(0, 1, name)
    return whole.hexdigest()

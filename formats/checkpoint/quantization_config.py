"""What a checkpoint declares about its own quantization.

Tensor names and types show how each matrix is stored. This adds FP8 block sizes, and refuses unsupported methods.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mxtile.formats.settings import Settings
from mxtile.formats.text import optional_json
from mxtile.system.errors import MxtileError

QUANTIZATION_CONFIG = "hf_quant_config.json"
METHODS = ("modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4")
FORMATS = (
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized"),
    *("float-quantized", "naive-quantized", "mixed-precision", "dense"),
)
"""The accepted values of compressed-tensors' `format`."""
_ALGORITHMS = re.compile(r"(W4A(16|8)_)?(NVFP4|MXFP4|MXFP8|FP8)(_FP8|_PER_CHANNEL_PER_TOKEN|_PB_WO)?|MIXED_PRECISION")
"""The accepted values of ModelOpt's `quant_algo`."""


@dataclass(frozen=True)
class Declared:
    quantized: bool = False
    blocks: tuple[tuple[int, int], ...] = ()
    """The rows and columns that may share an FP8 scale."""


def refusal(path: Path, found: str) -> MxtileError:
    return MxtileError(
        f"{path}: the checkpoint is quantized with {found}, and mxtile imports only NVFP4, FP8 and MX weights. "
        "Use the model's BF16, F16 or F32 checkpoint"
    )


def _tables(settings: Settings, key: str) -> Iterator[Settings]:
    return (Settings(settings.path, entry) for entry in settings.table(key).values() if isinstance(entry, Mapping))


def _check(settings: Settings) -> None:
    """Refuses unsupported settings in a quantization config, or in its section for some layers."""
    # bitsandbytes and MLX or GPTQ configs may have no quant_method.
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        raise refusal(settings.path, "bitsandbytes")
    if settings.get("bits") and settings.get("group_size") and settings.get("quant_method") is None:
        raise refusal(settings.path, "MLX or GPTQ (it has bits and group_size)")
    if (format := settings.text("format", "dense")) not in FORMATS:
        raise refusal(settings.path, f"the format {format}")
    if not _ALGORITHMS.fullmatch((algorithm := settings.text("quant_algo", "FP8")).upper()):
        raise refusal(settings.path, algorithm)
    if settings.table("weights").get("type", "float") != "float":
        raise refusal(settings.path, "integer weights")
    if settings.table("transform_config").get("config_groups"):
        raise refusal(settings.path, "rotations (transform_config)")
    if settings.table("sparsity_config").get("format", "dense") != "dense":
        raise refusal(settings.path, "sparse storage (sparsity_config)")


def _block(settings: Settings) -> Iterator[tuple[int, int]]:
    if (found := settings.get("weight_block_size", settings.table("weights").get("block_structure"))) is None:
        return
    if isinstance(found, str):  # As in "128x128".
        found = [int(side) if side.strip().isdecimal() else side for side in found.split("x")]
    if not isinstance(found, list) or len(found) != 2:
        raise MxtileError(f"{settings.path}: the size of FP8 blocks should be [rows, columns]. Get an intact copy")
    sides = Settings(settings.path, {"an FP8 block's height": found[0], "an FP8 block's width": found[1]})
    rows, columns = map(sides.count, sides.values)
    yield rows, columns


def read_declaration(config: Settings) -> Declared:
    """Refuses other kinds of quantization, before any weights are fetched."""
    tables = [Settings(config.path, config.table(key)) for key in ("quantization_config", "compression_config")]
    separate = Settings(path := config.path.with_name(QUANTIZATION_CONFIG), optional_json(path))
    tables.append(Settings(path, separate.table("quantization") or separate.values))
    parts = []
    for table in filter(lambda table: table.values, tables):
        if (method := table.text("quant_method", METHODS[0])).lower() not in METHODS:
            raise refusal(table.path, method)
        parts += [table, *_tables(table, "config_groups"), *_tables(table, "quantized_layers")]
    for part in parts:
        _check(part)
    return Declared(bool(parts), tuple(dict.fromkeys(block for part in parts for block in _block(part))))

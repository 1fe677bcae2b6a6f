"""Measures time and peak memory on synthetic checkpoints of several sizes, and prints a table.

python -m tests.scaling FOLDER [--model layers|width|experts|qwen3-30b] [--times 1 10] [--jobs JOB...] [-t THREADS]

Each checkpoint is made in FOLDER, and removed afterwards with all that was written.
"""

import argparse
import json
import math
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.real_shapes import MODELS as REAL_SHAPES
from tests.tiny_models import CONFIGS, random_tensor, tensor_shapes
from tests.tiny_tokenizer import write_tokenizer

SMOLLM2_360M = CONFIGS["llama"] | {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
SMOLLM2_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152}
POOL = 1 << 23
CALIBRATED = "--calibration self --calibration-tokens 256"
JOBS = {
    "quantize": "quantize checkpoint --calibration none -o model.gguf",
    "nvfp4": "quantize checkpoint --recipe nvfp4 --calibration none -o other.gguf",
    "export": "quantize checkpoint --layout ggml --calibration none -o other.gguf",
    "calibrated": f"quantize checkpoint {CALIBRATED} -o other.gguf",
    "mixed": f"quantize checkpoint --recipe mixed {CALIBRATED} -o other.gguf",
    "q4_k_m": "quantize checkpoint --recipe q4_k_m --calibration self -o other.gguf",
    "repack": "repack model.gguf --layout cpu -o other.gguf",
    "repack-ggml": "repack model.gguf --layout ggml -o other.gguf",
    "inspect": "inspect model.gguf --tensors",
    "verify": "inspect model.gguf --verify",
}
# A child's peak starts from its parent's size, so the parent is a bare interpreter.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, used = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, peak)
sys.exit(bool(status))
"""


def weights(config):
    return sum(map(math.prod, tensor_shapes(config).values()))


def with_layers(config, wanted):
    none, one = (weights(config | {"num_hidden_layers": layers}) for layers in (0, 1))
    return config | {"num_hidden_layers": max(round((wanted - none) / (one - none)), 1)}


def deeper(times):
    return with_layers(SMOLLM2_360M, times * weights(SMOLLM2_360M))


def wider(times):
    factor = max(round(math.sqrt(times)), 1)
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return with_layers(SMOLLM2_360M | {key: factor * SMOLLM2_360M[key] for key in sizes}, times * weights(SMOLLM2_360M))


def more_experts(times):
    """One layer of Granite 3.1 1B-A400M, with 8 experts at first."""
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 1024, "num_experts_per_tok": 8}
    return CONFIGS["granitemoe"] | sizes | {"num_local_experts": round(8 * times)}


def qwen3_30b(layers):
    architecture, _, vocabulary, config = REAL_SHAPES["qwen3-30b-a3b"]
    return CONFIGS[architecture] | config | {"num_hidden_layers": round(layers), "vocab_size": vocabulary}


MODELS = {"layers": deeper, "width": wider, "experts": more_experts, "qwen3-30b": qwen3_30b}


@cache
def _pool(columns):
    return random_tensor("pool", (2 * POOL // columns + 1, columns), 0).astype(ml_dtypes.bfloat16).ravel()


def write_large_checkpoint(folder, config):
    """As `write_checkpoint`, in little time and memory: matrices are cut from a pool of random numbers."""
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    shapes, entries, end, random = tensor_shapes(config), {}, 0, np.random.default_rng(0)
    for name, shape in shapes.items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header := json.dumps(entries).encode())) + header)
        for name, shape in shapes.items():
            if len(shape) == 1:
                file.write(random_tensor(name, shape, 0).astype(ml_dtypes.bfloat16).tobytes())
                continue
            for left in range(math.prod(shape), 0, -POOL):
                file.write(_pool(shape[-1])[random.integers(POOL) :][: min(left, POOL)].tobytes())
    return folder


def measure(folder, *arguments):
    """The seconds, the CPU seconds and the peak resident bytes of one command."""
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, "-m", "mxtile.cli", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    return tuple(map(float, done.stdout.split()))


def run_jobs(folder, config, jobs, threads):
    write_large_checkpoint(folder / "checkpoint", config)
    for job in (job for job in JOBS if job in jobs):
        arguments = JOBS[job].split()
        if "checkpoint" not in arguments:
            if not (folder / "model.gguf").exists():
                measure(folder, *JOBS["quantize"].split())
            shutil.rmtree(folder / "checkpoint", ignore_errors=True)
        yield job, *measure(folder, *arguments, *(() if arguments[0] == "inspect" else ("-t", threads)))
        (folder / "other.gguf").unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=MODELS, default="layers", help="what grows")
    parser.add_argument("--times", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--jobs", choices=JOBS, nargs="+", default=[j for j in JOBS if "self" not in JOBS[j]])
    parser.add_argument("-t", "--threads", type=int, default=2)
    options = parser.parse_args()
    print("| Job | Weights | Time | CPU time | Peak memory |\n|---|---|---|---|---|")
    for times in options.times:
        config = MODELS[options.model](times)
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for job, seconds, cpu, peak in run_jobs(Path(folder), config, options.jobs, options.threads):
                figures = f"{weights(config) / 1e6:,.0f} M | {seconds:.1f} s | {cpu:.1f} s | {peak / 1e6:.0f} MB"
                print(f"| {job} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

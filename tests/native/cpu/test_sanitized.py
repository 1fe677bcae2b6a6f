"""The tests of the CPU libraries once more, under the address and undefined-behaviour checks."""

import re
import shutil
import sys

import pytest

from mxtile.native.cpu.targets import CPU_TARGETS, FOLDER, best_cpu_target
from tests.native.cpu import sanitized

pytestmark = [
    pytest.mark.foreign,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"),
]

KERNELS = [
    f"tests/native/{name}.py"
    for name in (
        "test_products",
        "test_ops",
        "test_activation_rounding",
        "test_recurrence",
        "test_sequences",
        "test_stock_types",
        "test_kv_cache",
        "test_family_ops",
        "test_sparse_attention",
    )
]
OTHERS = ["tests/native/test_packing.py", "tests/native/test_search.py", "tests/recipes/calibration/test_feedback.py"]
STREAMING = "tests/runtime/streaming/test_results.py::test_architectures_formats_and_layouts"
SPANS = "tests/native/cpu/test_engine.py::test_attention_over_several_spans_is_right_however_it_is_shared_out"


def output(*arguments):
    done = sanitized.run_module(*arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:6000]
    return done.stdout


def passed(*arguments):
    return int(re.search(r"(\d+) passed", output("pytest", "-q", "-x", *arguments))[1])


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, id=target.name, marks=() if target is best_cpu_target() else pytest.mark.full)
        for target in CPU_TARGETS
    ],
)
def test_kernels(target):
    if not target.runs_here():
        pytest.skip(f"this CPU cannot run {target.name}")
    assert passed(*KERNELS, SPANS, "-k", target.name) > 250


def test_packing_search_and_streaming():
    assert passed(*OTHERS, STREAMING) > 50


@pytest.mark.parametrize("seeds", [(0, 19), pytest.param((19, 40), marks=pytest.mark.full)], ids=str)
def test_damaged_and_odd_models(seeds):
    """Seed 19 is the first to calibrate, which takes minutes under the checks."""
    assert "0 findings" in output("tests.fuzzing", "gguf_tensors", "odd_shapes", "--seeds", *seeds)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "report"),
    [
        ("routing.c", "engine, (experts + 2)", "engine, (experts + 1)", "AddressSanitizer"),
        (
            "cache.c",
            "op->kv_heads * head_page_bytes(op)",
            "op->kv_heads * head_page_bytes(op) / 2",
            "heap-buffer-overflow",
        ),
        ("embedding.c", "scale *= table->scales[0]", "scale *= table->scales[1]", "AddressSanitizer"),
        ("cache.c", "unit % job->strips", "(unit + 2) * 0x40000000 % job->strips", "signed integer overflow"),
    ],
    ids=["working memory", "cache", "operand", "overflow"],
)
def test_a_planted_fault_is_caught(tmp_path, file, right, wrong, report):
    source = (FOLDER / file).read_text()
    assert source.count(right) == 1
    (tmp_path / file).write_text(source.replace(right, wrong).replace('#include "', '#include "cpu/'))
    code = f"sanitized.STAND_INS[sanitized.FOLDER / {file!r}] = sanitized.Path({str(tmp_path / file)!r}); "
    test = "tests/native/test_ops.py::test_whole_model[scalar-3-mxfp6]"
    done = sanitized.run(code + "sanitized.start_module()", "pytest", test, capture_output=True, text=True)
    assert done.returncode and report in done.stderr

"""Ctrl-C while the CPU engine computes. latency.py measures how soon it is answered."""

import os
import pty
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.operands import Buffer
from mxtile.native.ops import Project, Target
from mxtile.runtime.model import Model
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.signals import GRACE_SECONDS
from mxtile.system.stopping import stop_flag, stoppable
from tests.faults.processes import Process, on_linux, slow
from tests.native.programs import ending_in, given, open_sequences
from tests.native.weights import random_weight
from tests.tiny_models import write_checkpoint


def test_a_prompt_stops_in_the_middle_of_an_op():
    """The call's flag is a byte of the op's own first result."""
    rng, out = np.random.default_rng(0), Buffer("out", 4096)
    source, fill = given(rng.standard_normal((32, 256)))
    program = ending_in(out, fill, Project(source, (Target(out, random_weight(rng, MXFP6, 4096, 256)),)))
    with open_sequences(select_backend(), program, Limits(32, 32, 1)) as engine:
        results = engine.engine._buffers[out]
        before = stop_flag.set(results.view(np.uint8)[0, 3:])
        with pytest.raises(KeyboardInterrupt):
            engine.forward(range(32), 0, 32)
        stop_flag.reset(before)
        assert results[:, :16].all() and not results[:, 256:].any()


@pytest.mark.parametrize("kind", ["resident", "streamed", "recurrent"])
@pytest.mark.parametrize("batch", [1, 40])
def test_a_context_that_was_stopped_anywhere_goes_on_rightly(mxtile, tiny_mixture, tmp_path, kilobytes, kind, batch):
    path = tmp_path / "a.gguf" if kind == "recurrent" else tiny_mixture
    if kind == "recurrent":
        assert (
            mxtile(
                "quantize", write_checkpoint(tmp_path / "hybrid", "qwen35"), "--calibration", "none", "-o", path
            ).status
            == 0
        )
    streaming, tokens = Streaming(150) if kind == "streamed" else None, list(range(40))
    with Model.load(path).open(select_backend(), Limits(64, batch, 2), streaming=streaming) as context:
        wanted = context.extend(tokens).copy()
        for delay in np.linspace(0, 0.004, 8):
            with stoppable() as flag, pytest.raises(KeyboardInterrupt):
                (timer := threading.Timer(delay, flag.__setitem__, (0, 1))).start()
                while True:
                    was_late = flag[0]
                    context.rewind(0)
                    context.extend(tokens)
                    assert not was_late
            timer.join()
            np.testing.assert_array_equal(context.extend(context.rewind_for(tokens)), wanted)


def test_a_flag_stops_only_its_own_calls(tiny_gguf):
    with Model.load(tiny_gguf).open(select_backend(), Limits(64)) as context, ThreadPoolExecutor(1) as other:
        with stoppable() as flag:
            flag[0] = 1
            wanted = other.submit(context.extend, [1, 2]).result().copy()
            with pytest.raises(KeyboardInterrupt):
                context.extend([3])
        np.testing.assert_array_equal(context.extend(context.rewind_for([1, 2])), wanted)


def compute_on(process, seconds):
    def used():
        return int(Path(f"/proc/{process.popen.pid}/stat").read_text().rsplit(")")[-1].split()[11])

    until = used() + seconds * os.sysconf("SC_CLK_TCK")
    while process.popen.poll() is None and used() < until:
        time.sleep(0.02)


@slow
@on_linux
def test_a_chat_stops_a_long_op_and_goes_on(mxtile, tmp_path):
    """Its first attention alone would take several times the CPU time that the process may have."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 8, "head_dim": 64, "max_position_embeddings": 1 << 16}
    assert (
        mxtile(
            "quantize", write_checkpoint(tmp_path / "wide", **sizes), "--calibration", "none", "-o", tmp_path / "a.gguf"
        ).status
        == 0
    )
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"hi\n")
    command = "run", tmp_path / "a.gguf", "--system", "X" * 60000, "-c", 0, "-b", 1 << 16, "-t", 1
    limited = ["sh", "-c", 'ulimit -t 15; exec "$@"', "sh"]
    with Process(*command, prefix=limited, stdin=terminal, pause="mxtile.native.cpu.engine:reserve_zeroed") as chat:
        chat.go_on()
        compute_on(chat, 2)
        chat.popen.send_signal(signal.SIGINT)
        time.sleep(2 * GRACE_SECONDS)
        os.write(keyboard, b"/exit\n")
        status, _, err = chat.outcome()
    for descriptor in (keyboard, terminal):
        os.close(descriptor)
    assert (status, "(stopped)" in err) == (0, True), err

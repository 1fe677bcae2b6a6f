import io
import os
import pty
import re
import select
import string
import subprocess
import sys

import pytest

from mxtile.formats.gguf_reader import open_gguf
from mxtile.formats.tokenizer import Detokenizer, Tokenizer
from mxtile.formats.tokenizer_keys import TOKENS
from mxtile.runtime.sampling import Sampler
from tests.gguf_edits import write_tensors

PATIENCE_SECONDS = 120


@pytest.fixture
def run(mxtile, tiny_gguf):
    return lambda *arguments: mxtile("run", tiny_gguf, "-n", 12, "--seed", 1, *arguments)


def test_the_record_and_the_stream_agree(run, tiny_gguf, backend):
    tokenizer = Tokenizer(open_gguf(tiny_gguf))
    arguments = ("-p", "hello", "--system", "S", "--backend", backend.name)
    record = run(*arguments, "--json").json()
    chat = "<|begin|><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert record["prompt_tokens"] == tokenizer.encode(chat)
    assert record["text"] == Detokenizer(tokenizer).add(record["tokens"])
    assert (len(record["tokens"]), record["finish_reason"], record["backend"]) == (12, "length", backend.name)
    assert min(record["prefill_tokens_per_second"], record["decode_tokens_per_second"]) > 0
    status, out, err = run(*arguments)
    assert (status, out, "12 generated" in err) == (0, record["text"] + "\n", True)


def test_a_prompt_from_a_file_or_a_pipe(run, tmp_path, monkeypatch):
    expected = run("-p", "é\ntwo", "--json").json()["prompt_tokens"]
    (tmp_path / "p.txt").write_bytes("é\r\ntwo\r\n".encode("utf-16"))
    assert run("-f", tmp_path / "p.txt", "--json").json()["prompt_tokens"] == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\ntwo\n".encode())))
    assert run("--json").json()["prompt_tokens"] == expected


def test_seeds_and_greedy_choices(run):
    def tokens(*arguments):
        return run("-p", "hello", "--json", *arguments).json()["tokens"]

    drawn = run("-p", "hello", "--json", "--temp", 3, "--seed", -1).json()
    assert drawn["tokens"] == tokens("--temp", 3, "--seed", drawn["seed"])
    assert tokens("--temp", 3) != tokens("--temp", 3, "--seed", 2)
    assert tokens("--temp", 0) == tokens("--top-k", 1) == tokens("--top-p", 0) == tokens("--min-p", 1)
    assert tokens("--temp", 0) != tokens("--temp", 0, "--repeat-penalty", 0.01)


def test_padding_rows_are_never_generated(run):
    tokens = run("-p", "a", "--json", "--temp", 100, "--top-k", 0, "-n", 60).json()["tokens"]
    assert len(tokens) > 20
    assert max(tokens) < 299


def test_a_stop_string(run):
    text = run("-p", "hello", "--json").json()["text"]
    record = run("-p", "hello", "--json", "--stop", "never", "--stop", text[3:7]).json()
    assert (record["text"], record["finish_reason"]) == (text[: text.index(text[3:7])], "stop")


def test_a_full_context_ends_the_reply_with_a_notice(run):
    outcome = run("-p", "A", "--raw", "-c", 6, "--json")
    assert (len(outcome.json()["tokens"]), outcome.json()["finish_reason"]) == (4, "context")
    assert "the context of 6 tokens is full" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-p", "X" * 300], 1, "longer than the context of 256"),
        (["-p", "hello", "-c", 4], 1, "longer than the context of 4"),
        (["-p", "hello", "-c", 2**40], 1, "past the limit"),
        (["-p", ""], 1, "the prompt is empty"),
        (["-f", "absent.txt"], 1, "cannot read absent.txt"),
        (["-p", "a", "--backend", "abacus"], 2, "abacus"),
        (["-p", "a", "--backend", "hip"], 1, "hip back end"),
        (["-p", "a", "-f", "b"], 2, "not both"),
        (["-p", "a", "--raw", "--system", "b"], 2, "--raw turns off"),
        (["-p", "a", "--top-p", 2], 2, "--top-p"),
    ],
)
def test_bad_input(run, arguments, status, cause):
    outcome = run(*arguments)
    assert (outcome.status, outcome.out) == (status, "")
    assert cause in outcome.err


def type_into_chat(monkeypatch, *lines):
    keyboard = io.StringIO("".join(f"{line}\n" for line in lines))
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)


def test_a_chat_survives_an_interrupted_reply_and_a_full_context(run, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.setattr(Sampler, "sample", lambda *arguments: 40)
        raise KeyboardInterrupt

    monkeypatch.setattr(Sampler, "sample", interrupted)
    type_into_chat(monkeypatch, "one", "X" * 300, "two", "/exit", "unread")
    status, out, err = run()
    assert (status, out) == (0, "\n" + "%" * 12 + "\n")
    assert re.search(r"\(stopped\).*/clear starts afresh.*12 generated", err, re.DOTALL)


def test_a_chat_on_a_terminal(tiny_gguf):
    screen, terminal = pty.openpty()

    def read_to_prompt():
        shown = ""
        while not re.search(r"(leaves\.|/s\)|/clear)\s+(\x1b\S+)?> $", shown):
            assert select.select([screen], [], [], PATIENCE_SECONDS)[0], shown
            shown += os.read(screen, 4096).decode(errors="replace")
        return shown

    def tokens_computed(line):
        os.write(screen, f"{line}\n".encode())
        return int(re.search(r"\((\d+) prompt tokens", read_to_prompt())[1])

    command = [sys.executable, "-m", "mxtile.cli", "run", tiny_gguf, "-n", "2", "--temp", "0"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as chat:
        os.close(terminal)
        try:
            read_to_prompt()
            first, second = tokens_computed("A" * 100), tokens_computed("B")
            assert first > 100 > second  # The first turn stays in the KV cache.
            os.write(screen, b"/clear\n")
            read_to_prompt()
            assert tokens_computed("A" * 100) == 1
            os.write(screen, b"\x04")
            assert chat.wait(PATIENCE_SECONDS) == 0
        finally:
            chat.kill()
            os.close(screen)


@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_is_asked_for_and_changes_only_the_counts(run, tiny_gguf, free_guesses, temperature):
    arguments = ("-p", string.printable, "-n", 40, "--temp", temperature)
    plain = run(*arguments, "--json").json()
    assert (plain["drafted"], plain["accepted"]) == (0, 0)
    looked_up = run(*arguments, "--json", "--spec", "ngram").json()
    assert (looked_up["tokens"], looked_up["drafted"] > 0) == (plain["tokens"], True)
    assert run(*arguments, "--json", "--spec", tiny_gguf, "-b", 2).json()["accepted"] == 19
    status, out, err = run(*arguments, "--spec", tiny_gguf, "--draft-max", 2)
    assert (status, out, "26 of 26 guesses accepted" in err) == (0, plain["text"] + "\n", True)


def test_a_drafter_that_cannot_serve(run, tiny_gguf, tmp_path):
    model = open_gguf(tiny_gguf)
    tokens = ["other" if index == 100 else token for index, token in enumerate(model.metadata[TOKENS])]
    other = write_tensors(tmp_path / "other.gguf", *model.tensors.values(), metadata={**model.metadata, TOKENS: tokens})
    assert run("-p", "hello", "--draft-max", 3).status == 2
    problems = {"ngrams": "--spec takes ngram", "mtp": "has no multi-token", other: "cannot draft .*: token 100 is"}
    for spec, problem in problems.items():
        status, out, err = run("-p", "hello", "--spec", spec)
        assert (status, out, bool(re.search(problem, err))) == (1, "", True)

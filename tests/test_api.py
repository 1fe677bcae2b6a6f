"""`mxtile.api` against the commands, and against its page."""

import dataclasses
import gc
import inspect
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from mxtile import api
from mxtile.cli import quantize
from tests.faults.processes import slow
from tests.tiny_tokenizer import CORPUS

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def source(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("eval.txt").write_text(CORPUS * 10)
    return tiny_gguf.parent / "llama"


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.full)], ids=["tiny", "real"])
def test_the_examples_run(source, capsys, request, is_real):
    if is_real:
        Path("eval.txt").write_bytes((request.getfixturevalue("shared") / "data" / "eval.txt").read_bytes())
    code = "".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    exec(code if is_real else code.replace(MODEL, source.as_posix()), {})
    chosen, *_, refusal = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\w+\.gguf: [\d.]+ bits per weight; lossless export: True", chosen)
    assert refusal.startswith("stock.gguf already exists. ")


@pytest.mark.parametrize("name", sorted(set(api.__all__) - {"MxtileError", "LoadedModel", "Stream"}))
def test_the_page_gives_every_argument_and_field(name):
    if dataclasses.is_dataclass(promised := getattr(api, name)):
        rows = PAGE.split(f"| Field of `{name}`")[1].split("\n\n")[0].splitlines()[2:]
        listed = [field for row in rows for field in re.findall(r"`(\w+)`", row.split("|")[1])]
        assert listed == [field.name for field in dataclasses.fields(promised)]
    else:
        bare = [each.replace(annotation=each.empty) for each in inspect.signature(promised).parameters.values()]
        assert f"{name}{inspect.Signature(bare)}" in " ".join(PAGE.split())


def same_keys(record, result):
    found = json.loads(json.dumps(vars(result), default=str))
    formats = {tensor["name"]: tensor["format"] for tensor in record.get("tensors", ())}
    return found == {
        key: ({"parts": [record.get("output")]} | record | {"tensor_formats": formats})[key] for key in found
    }


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        (
            {"recipe": "nvfp4", "overrides": {"*_down*": "q8_0"}, "calibration": "none"},
            "--recipe nvfp4 --set *_down*=q8_0 --calibration none",
        ),
        pytest.param(
            {"bpw": 6.0, "layout": "cpu", "calibration": Path("eval.txt"), "calibration_tokens": 256},
            "--bpw 6 --layout cpu --calibration eval.txt --calibration-tokens 256",
            marks=slow,
        ),
    ],
)
def test_quantize_gives_the_commands_file(mxtile, source, options, flags):
    record = mxtile("quantize", source, "-o", "a.gguf", *flags.split(), "--json").json()
    wanted = Path("a.gguf").read_bytes()
    Path("a.gguf").write_bytes(b"old")
    assert same_keys(record, api.quantize(source, "a.gguf", force=True, **options))
    assert Path("a.gguf").read_bytes() == wanted


def test_repack_and_evaluate_give_the_commands_figures(mxtile, source, tiny_gguf):
    written = api.repack(tiny_gguf, "a.gguf", layout="cpu")
    assert same_keys(
        mxtile("repack", tiny_gguf, "-o", "a.gguf", "--layout", "cpu", "--force", "--json").json(), written
    )
    flags = "-f", "eval.txt", "--reference", source, "-c", 32, "--chunks", 2, "--backend", "scalar", "--json"
    records = mxtile("eval", "a.gguf", tiny_gguf, *flags).json()["results"]
    scores = api.evaluate(["a.gguf", tiny_gguf], "eval.txt", reference=source, context=32, chunks=2, backend="scalar")
    assert [same_keys(*pair) for pair in zip(records, scores, strict=True)] == [True, True]


def test_quantize_has_every_option_of_the_command():
    assert set(inspect.signature(quantize.command).parameters) - {"json"} == set(
        inspect.signature(api.quantize).parameters
    )


def test_a_set_of_files_a_split_and_a_saved_recipe(source):
    files = api.quantize(source, "set", recipe=["nvfp4", "q8_0"], calibration="none", split_max_size="100kB")
    assert sorted(Path("set").iterdir()) == [part for file in files for part in file.parts] and files[0].parts[1:]
    first = api.quantize(source, recipe="nvfp4", calibration="none", save_recipe="mine.toml")
    again = api.quantize(source, recipe=Path("mine.toml"), dry_run=True)
    assert first.output == Path("llama-nvfp4.gguf") and again.tensor_formats == first.tensor_formats


def test_load_gives_the_replies_of_run_to_any_number_of_threads(mxtile, tiny_gguf):
    flags = "run", tiny_gguf, "-p", "hello world", "-n", 30, "--json", "--seed"
    with api.load(tiny_gguf, parallel=3, spec="ngram") as model, ThreadPoolExecutor(5) as threads:
        replies = list(threads.map(lambda seed: model.chat("hello world", seed=seed, max_tokens=30), range(5)))
        assert [reply.tokens for reply in replies] == [mxtile(*flags, seed).json()["tokens"] for seed in range(5)]
        stream = model.chat([{"role": "user", "content": "hello world"}], stream=True, seed=0, max_tokens=30)
        assert "".join(stream) == replies[0].text and stream.result() == replies[0]
        assert model.generate("hello world", seed=1, max_tokens=30).text == mxtile(*flags, 1, "--raw").json()["text"]
    with pytest.raises(api.MxtileError, match="closed"):
        model.chat("hello")


def test_a_stream_or_a_model_that_is_dropped_gives_back_what_it_held(tiny_gguf):
    model = api.load(tiny_gguf, context=100_000, parallel=1)
    for leave in (api.Stream.close, lambda stream: None):
        next(stream := model.generate("a", stream=True, ignore_eos=True))
        leave(stream)
        del stream
        assert model.chat("a", max_tokens=1).tokens
    assert model._service.totals.generated_tokens < 50_000
    del model
    gc.collect()
    assert not any(thread.name == "mxtile scheduler" for thread in threading.enumerate())


def test_a_size_in_words_or_in_bytes(source, tiny_gguf):
    most = tiny_gguf.stat().st_size // 1000 - 20
    plans = [api.quantize(source, "a.gguf", size=size, dry_run=True) for size in (f"{most}kB", most * 1000)]
    assert plans[0] == plans[1] and plans[0].bytes <= most * 1000


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda source: api.quantize(source, "a.gguf", size="large"), "is not a size"),
        (lambda source: api.quantize(source, "a.gguf", bpw=float("nan")), "bpw"),
        (lambda source: api.quantize(source, "a.gguf", threads=0), "threads should be at least 1"),
        (lambda source: api.quantize(source, "a.gguf", layout="other"), "there is no layout"),
        (lambda source: api.quantize(source, "a.gguf", recipe=Path("nvfp4")), "nvfp4"),
        (lambda source: api.quantize(source, "a.gguf", calibration=Path("self")), "self"),
        (lambda source: api.repack("absent.gguf", "a.gguf", layout="cpu"), "absent.gguf"),
        (lambda source: api.evaluate("a.gguf", "eval.txt"), "a list"),
        (lambda source: api.evaluate([], "eval.txt"), "a list"),
        (lambda source: api.evaluate(["a.gguf"], "eval.txt", context=2), "context should be at least 3"),
        (lambda source: api.evaluate([source.parent / "tiny.gguf"], "absent.txt"), "absent.txt"),
        (lambda source: api.evaluate([source.parent / "tiny.gguf"], "eval.txt", context=8, backend="x"), "back end"),
        (lambda source: api.quantize(source, "a.gguf", size=-1), "size should be at least 1"),
        (lambda source: api.quantize(source, "a.gguf", threads=10**6), "threads should be at most"),
        (lambda source: api.quantize(source, "a.gguf", bpw=float("inf")), "bpw should be at most"),
        (lambda source: api.quantize(source, effort=9), "effort should be at most 8"),
        (lambda source: api.quantize(source, size=[1, 2], bpw=3), "two ways"),
        (lambda source: api.load("absent.gguf"), "absent.gguf"),
        (lambda source: api.load(source.parent / "tiny.gguf", cache_type="q1"), "cache_type"),
        (lambda source: api.load(source.parent / "tiny.gguf").chat("a", temprature=0), "temprature"),
        (lambda source: api.load(source.parent / "tiny.gguf").chat([object()]), "plain JSON"),
        (lambda source: api.load(source.parent / "tiny.gguf").generate("a" * 300), "too long"),
        (lambda source: api.quantize("x" * 300, "a.gguf"), "no such" if sys.platform == "win32" else "too long"),
    ],
)
def test_bad_input(source, call, problem):
    with pytest.raises(api.MxtileError, match=problem):
        call(source)
    assert [path.name for path in Path().iterdir()] == ["eval.txt"]


def test_no_file_stays_open_after_a_call(tiny_gguf, tmp_path):
    """Windows could not replace or delete it. Elsewhere the garbage collector may take its time."""
    (text := tmp_path / "text").write_text("Some words to predict. " * 20)
    first = api.repack(tiny_gguf, tmp_path / "first.gguf", layout="cpu").output

    def reply():
        with api.load(first) as model:
            model.generate("hello", max_tokens=2)
        return model

    for use in (
        reply,
        lambda: api.evaluate([first], text, context=32, chunks=1),
        lambda: api.repack(first, tmp_path / "second.gguf", layout="tile"),
    ):
        result = use()
        if sys.platform != "win32":
            gc.collect()
        assert result and not [file for file in psutil.Process().open_files() if Path(file.path).name == first.name]
        api.repack(tiny_gguf, first, layout="cpu", force=True)

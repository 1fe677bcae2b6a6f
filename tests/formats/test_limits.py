"""A file past a limit is refused by name, with little memory."""

import json
import os
import re
import struct
from pathlib import Path

import pytest

from mxtile.formats import limits
from mxtile.formats.checkpoint.files import INDEX, WEIGHTS
from mxtile.formats.checkpoint.safetensors_file import list_tensors
from mxtile.formats.gguf import spec
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.logits_file import LogitsFile
from mxtile.formats.text import read_json
from mxtile.native.engine import Limits
from mxtile.recipes.planning.recipe import load_recipe
from mxtile.runtime.sources import open_source
from mxtile.system import confinement
from mxtile.system.errors import MxtileError
from tests.gguf_edits import write_tensors
from tests.runtime.scripted import scripted_context
from tests.tiny_models import edit_config, write_checkpoint
from tests.tiny_tokenizer import added_token, edit_json

ALL = {name: limit for name, limit in vars(limits).items() if isinstance(limit, limits.Limit)}
HOLLOW_BYTES = 1 << 33


def written(path, data, size=None):
    """Past `data` the file is a hole."""
    path.write_bytes(data)
    os.truncate(path, size or len(data))
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf(body=b"", tensors=0, keys=0):
    start = spec.MAGIC + struct.pack("<IQQ", spec.VERSION, tensors, keys)
    return lambda folder: open_gguf(written(folder / "a.gguf", start + body, 1 << 26))  # Its mapping counts as memory.


def array(key, kind, length):
    return string(key) + struct.pack("<IIQ", spec.ARRAY, kind, length)


def split_gguf(folder, count):
    open_gguf(write_tensors(folder / "a-00001-of-00002.gguf", metadata={"split.count": count}))


def safetensors(name="a", shape=(1,)):
    header = json.dumps({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()
    return lambda folder: list_tensors(written(folder / WEIGHTS, string(header) + b"\0"))


def checkpoint(edit, architecture="llama"):
    def use(folder):
        edit(write_checkpoint(folder, architecture, hidden_size=64))
        open_source(str(folder))

    return use


def config(architecture="llama", **changed):
    return checkpoint(lambda folder: edit_config(folder, **changed), architecture)


def index(places):
    return checkpoint(lambda folder: edit_json(folder / INDEX, weight_map=places))


def logits(folder, context, vocabulary):
    LogitsFile.open(written(folder / "a.kld", b"_logits_" + struct.pack("<3i", context, vocabulary, 1)))


def recipe(text, size=None):
    return lambda folder: load_recipe(str(written(folder / "a.toml", text.encode(), size)))


CASES = [
    ("HEADER_BYTES", lambda n: gguf(string(b"a") + struct.pack("<IQ", spec.STRING, n), keys=1)),
    ("HEADER_BYTES", lambda n: lambda f: list_tensors(written(f / WEIGHTS, struct.pack("<Q", n), HOLLOW_BYTES))),
    ("KEYS", lambda n: gguf(keys=n)),
    ("TENSORS", lambda n: gguf(tensors=n)),
    ("ARRAY_LENGTH", lambda n: gguf(array(b"a", spec.STRING, n), keys=1)),
    ("ARRAY_LENGTH", lambda n: gguf(array(b"a", spec.UINT32, n), keys=1)),
    ("NAME_LENGTH", lambda n: gguf(string(b"a" * n), keys=1)),
    ("NAME_LENGTH", lambda n: gguf(string(b"a" * n), tensors=1)),
    ("NAME_LENGTH", lambda n: safetensors("a" * n)),
    ("NAME_LENGTH", lambda n: config(model_type="a" * n)),
    ("NAME_LENGTH", lambda n: index({"a": "b" * n})),
    ("NAME_LENGTH", lambda n: recipe(f"rules = [{{match = '{'*' * n}', format = 'f32'}}]")),
    ("DIMENSIONS", lambda n: gguf(string(b"a") + struct.pack("<I", n), tensors=1)),
    ("EXTENT", lambda n: gguf(string(b"a") + struct.pack("<IQ", 1, n), tensors=1)),
    ("EXTENT", lambda n: safetensors(shape=(0, n))),
    ("ALIGNMENT", lambda n: gguf(string(b"general.alignment") + struct.pack("<II", spec.UINT32, 2 * n - 2), keys=1)),
    ("STORED_DIMENSIONS", lambda n: safetensors(shape=(1,) * n)),
    ("SHARDS", lambda n: index({str(k): str(k) for k in range(n)})),
    ("SHARDS", lambda n: lambda f: split_gguf(f, n)),
    ("JSON_BYTES", lambda n: lambda f: read_json(written(f / "a.json", b"{", n))),
    ("JSON_VALUES", lambda n: lambda f: read_json(written(f / "a.json", b'{"a":[' + b"[]," * (n // 2) + b"0]}"))),
    ("NESTING", lambda n: lambda f: read_json(written(f / "a.json", b'{"a":' * n + b"0" + b"}" * n))),
    ("VOCABULARY", lambda n: config(vocab_size=n)),
    ("VOCABULARY", lambda n: checkpoint(lambda f: edit_json(f / "tokenizer.json", added_tokens=[added_token(n, "a")]))),
    ("VOCABULARY", lambda n: lambda f: logits(f, 8, n)),
    ("LAYERS", lambda n: config(num_hidden_layers=n)),
    ("WIDTH", lambda n: config(intermediate_size=n)),
    ("HEADS", lambda n: config(num_attention_heads=n, head_dim=2)),
    ("HEAD_SIZE", lambda n: config(head_dim=n)),
    ("STATE_SIZE", lambda n: config("qwen35", linear_key_head_dim=n, linear_value_head_dim=n)),
    ("EXPERTS", lambda n: config("mixtral", num_local_experts=n)),
    ("TAPS", lambda n: config("qwen35", linear_conv_kernel_dim=n)),
    ("CONTEXT", lambda n: lambda f: logits(f, n, 8)),
    ("CONTEXT", lambda n: lambda f: Limits(n)),
    ("BATCH", lambda n: lambda f: scripted_context(size=n, batch=n)[0].extend([0] * n)),
    ("TEMPLATE_BYTES", lambda n: checkpoint(lambda f: written(f / "chat_template.jinja", b"a", HOLLOW_BYTES))),
    ("TEMPLATE_BYTES", lambda n: checkpoint(lambda f: edit_json(f / "tokenizer_config.json", chat_template="a" * n))),
    ("RECIPE_BYTES", lambda n: recipe("#", n)),
    ("RULES", lambda n: recipe(f"rules = [{'1,' * n}]")),
]


def assert_refused(name, use, folder):
    with pytest.raises(MxtileError, match=f"limit (is|of) {getattr(limits, name).most}"), confinement.limited(0, 200):
        use(folder)


@pytest.mark.parametrize(("name", "case"), CASES, ids=[name for name, _ in CASES])
def test_just_past_a_limit(tmp_path, name, case):
    assert_refused(name, case(ALL[name].most + 1), tmp_path)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("STRINGS", gguf(array(b"a", spec.STRING, 3) + bytes(24) + array(b"b", spec.STRING, 3), keys=2)),
        ("STORED_TENSORS", index(dict.fromkeys("abcdef", WEIGHTS))),
        ("RECIPE_BYTES", lambda _: load_recipe("/dev/zero")),
    ],
)
def test_limits_that_take_long_to_reach_are_lowered(tmp_path, monkeypatch, name, use):
    monkeypatch.setattr(limits, name, ALL[name]._replace(most=5))
    assert_refused(name, use, tmp_path)


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    stated = re.findall(r"^\|.*\| ([\d,]+) \| `([A-Z_]+)` \|$", page, re.MULTILINE)
    wanted = {name: limit.most for name, limit in ALL.items()}
    wanted |= {name: most for name, most in vars(confinement).items() if name.startswith("CONFINED_")}
    assert {name: int(most.replace(",", "")) for most, name in stated} == wanted

"""What llama.cpp makes of the keys that are written for it."""

import re
from dataclasses import replace

import pytest

from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.export import llama_cpp_obstacle
from mxtile.formats.tokenizer.pretokenizers import PRETOKENIZERS
from tests.formats.tokenizer.test_export import splits
from tests.gguf_edits import write_gguf
from tests.oracle import llama_cpp
from tests.tokenizer_families import AWKWARD, FAMILIES, QWEN2, SMOLLM2

pytestmark = pytest.mark.oracle

STRUCTURES = {
    name: replace(SMOLLM2, parts=SMOLLM2.parts | splits(*PRETOKENIZERS[name].patterns))
    for name in ("bloom", "viking", "jais-2", "exaone-moe", "deepseek-llm", "chameleon")
}
CASES = STRUCTURES | {name: FAMILIES[name] for name in ("llama3", "smollm2", "falcon3")}
CASES["lowercase"] = replace(QWEN2, parts=QWEN2.parts | {"normalizer": {"type": "Lowercase"}})


def written(family, folder):
    model = family.write(folder)
    write_gguf(folder / "a.gguf", {"general.architecture": "llama", **model.metadata}, [], [])
    return model, folder / "a.gguf"


@pytest.mark.parametrize("name", CASES)
def test_there_is_an_obstacle_just_where_the_ids_differ(tmp_path, name):
    model, path = written(CASES[name], tmp_path)
    (tmp_path / "a.txt").write_bytes((text := "".join(AWKWARD[:6])).encode())
    is_alike = Tokenizer(model).encode_prompt(text) == llama_cpp.tokenize(path, tmp_path / "a.txt")
    assert is_alike == (llama_cpp_obstacle(model.metadata) is None)


def test_llama_cpp_stops_at_the_end_that_only_the_template_shows(tmp_path):
    template = "{% for turn in messages %}{{ turn.content }}<done>{% endfor %}"
    model, path = written(replace(SMOLLM2, template=template, last={"<done>": {}}), tmp_path)
    flags = [] if llama_cpp.is_build_9222() else ["--verbose"]
    said = llama_cpp.run("llama-tokenize", "-m", path, "-p", "a", *flags).stderr
    assert re.search(rf"- {model.metadata[keys.END_IDS[1]]} \('<done>'\)", said.partition("all EOG tokens")[2])

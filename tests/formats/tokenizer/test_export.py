import json
import re
from dataclasses import replace

import pytest

from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.export import for_llama_cpp, llama_cpp_obstacle, pretokenizer_name
from mxtile.formats.tokenizer.pretokenizers import FALLBACK, PRETOKENIZERS
from tests.tiny_tokenizer import BYTE_LEVEL, text_model, write_sentencepiece_tokenizer
from tests.tokenizer_families import FAMILIES

(QWEN,), (BLOOM,) = PRETOKENIZERS["qwen2"].patterns, PRETOKENIZERS["bloom"].patterns
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}


def splits(*patterns, behavior="Isolated", invert=False):
    steps = [{"type": "Split", "pattern": {"Regex": p}, "behavior": behavior, "invert": invert} for p in patterns]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, BYTE_LEVEL | {"use_regex": False}]}}


def family_with(folder, name, **parts):
    return replace(FAMILIES[name], parts=FAMILIES[name].parts | parts).write(folder)


@pytest.mark.parametrize("name", ["llama2", "mistral", "llama3", "qwen3", "gemma3", "granite", "smollm2"])
def test_well_known_tokenizers_can_be_exported_as_they_are(tmp_path, name):
    model = FAMILIES[name].write(tmp_path)
    assert llama_cpp_obstacle(model.metadata) is None
    assert repr(for_llama_cpp(model)) == repr(model.metadata)


@pytest.mark.parametrize(
    ("name", "parts", "cause"),
    [
        ("falcon3", {}, "no pre-tokenizer"),
        ("qwen2", splits(r"\w+"), "no pre-tokenizer"),
        ("qwen2", splits(QWEN, behavior="Contiguous"), "no pre-tokenizer"),
        ("qwen2", splits(BLOOM, behavior="Removed", invert=True), "no pre-tokenizer"),
        ("qwen2", {"normalizer": {"type": "NFKC"}}, "NFKC normalizer"),
        ("qwen2", {"model": {"ignore_merges": True}}, "differs in ignore_merges"),
        ("smollm2", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "a space before the text"),
        ("flags in the config", {}, r"rstrip flag of the token <\|im_end\|>"),
        ("mistral", {"normalizer": {"type": "Lowercase"}}, "Lowercase step"),
        ("mistral", {"pre_tokenizer": METASPACE | {"split": True}}, "Metaspace step"),
        ("llama2", {"pre_tokenizer": {"type": "Digits", "individual_digits": True}}, "Digits step"),
        ("llama2", {"model": {"unk_token": "<unk>"}}, "byte_fallback"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_named(tmp_path, name, parts, cause):
    assert re.search(cause, llama_cpp_obstacle(family_with(tmp_path, name, **parts).metadata))


def test_a_difference_that_changes_no_id_is_no_obstacle(tmp_path):
    def obstacle(model, settings=None, **parts):
        source = json.loads(model.metadata[keys.HUGGING_FACE]) | parts
        source["model"] |= settings or {}
        return llama_cpp_obstacle(model.metadata | {keys.HUGGING_FACE: json.dumps(source)})

    pieces = text_model(tmp_path / "pieces", write_sentencepiece_tokenizer)
    assert obstacle(text_model(tmp_path / "bytes"), {"ignore_merges": True}) is None
    assert obstacle(pieces, pre_tokenizer={"type": "Digits", "individual_digits": True}) is None
    assert obstacle(pieces, pre_tokenizer=METASPACE | {"split": True}) is None
    unspaced = replace(FAMILIES["smollm2"], listed={"<|im_start|>": {"rstrip": True}})
    assert llama_cpp_obstacle(unspaced.write(tmp_path).metadata) is None


def test_every_structure_gets_a_name_that_splits_alike():
    for pretokenizer in PRETOKENIZERS.values():
        if pretokenizer.byte_level and not pretokenizer.replacements:
            model = {"vocab": {"a": 0, "aa": 1}, "merges": [], "ignore_merges": pretokenizer.ignores_merges}
            name = pretokenizer_name(splits(*pretokenizer.patterns) | {"model": model, "added_tokens": []})
            assert PRETOKENIZERS[name][:2] == pretokenizer[:2]


def test_a_name_that_older_builds_know_is_preferred_where_it_serves():
    model = {"vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]], "ignore_merges": True}
    assert (
        pretokenizer_name(splits(*PRETOKENIZERS["gpt-4o"].patterns) | {"model": model, "added_tokens": []}) == "gpt-4o"
    )


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        (splits(QWEN, behavior="Removed", invert=True), "qwen2"),
        (splits(QWEN.replace("]?", "]?+").replace(r"\s*[\r\n]+", r"\s*[\r\n]")), "qwen2"),
        (splits(BLOOM.replace("|", "|[").replace(")", "])")), "bloom"),
    ],
)
def test_other_spellings_of_a_structure(parts, name):
    assert pretokenizer_name(parts | {"model": {}}) == name


def test_an_older_file_gets_the_name_that_it_lacks(tmp_path):
    model = family_with(tmp_path, "qwen2", **splits(BLOOM))
    older = replace(model, metadata=model.metadata | {keys.PRE: FALLBACK})
    assert "splits text as bloom does" in llama_cpp_obstacle(older.metadata)
    assert llama_cpp_obstacle(for_llama_cpp(older)) is None

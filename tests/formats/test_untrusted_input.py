"""Templates, patterns and recipes from strangers end, and reach nothing."""

import json
from dataclasses import replace

import pytest

from mxtile.formats.tokenizer.chat_template import ChatTemplate
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.keys import HUGGING_FACE
from mxtile.formats.tokenizer.steps import is_ordinary
from mxtile.recipes.planning.recipe import load_recipe
from mxtile.system import confinement
from mxtile.system.errors import MxtileError
from tests.tiny_tokenizer import BYTE_LEVEL, CORPUS, added_token, text_model
from tests.tokenizer_families import FAMILIES

ENDS = "did not finish within|more than 50 MB of memory"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(confinement, "CONFINED_SECONDS", 0.15)
    monkeypatch.setattr(confinement, "CONFINED_MEGABYTES", 50)


def render(source):
    return ChatTemplate(source, {}, "m.gguf").render([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{% set s = namespace(a='a') %}{% for _ in range(99) %}{% set s.a = s.a + s.a %}{% endfor %}",
    ],
)
def test_a_template_ends(impatient, source):
    with pytest.raises(MxtileError, match=rf"m\.gguf: .*({ENDS}).*--raw"):
        render(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ cycler.__init__.__globals__.os }}", "unsafe"),
        ("{{ raise_exception.__globals__['json'] }}", "unsafe"),
        ("{{ strftime_now | attr('__closure__') | attr('x') }}", "unsafe"),
        ("{{ ('{0.__class__.__base__}' | attr('format'))(messages) }}", "unsafe"),
        ("{{ (messages | map('string')).gi_frame.f_back }}", "unsafe"),
        ("{{ self._TemplateReference__context.environment }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 999 + ")" * 999 + " }}", "cannot be read"),
        ("{{ 'a' * 300000 }}", "writes 300000 characters"),
    ],
    ids=range(10),
)
def test_a_template_reaches_nothing(source, cause):
    with pytest.raises(MxtileError, match=cause):
        render(source)


def test_a_recipe_with_an_endless_dotted_key(impatient, tmp_path):
    (tmp_path / "a.toml").write_text("a." * 500_000 + "a = 1")
    with pytest.raises(MxtileError, match=f"{ENDS}|more than the allowed"):  # Later Pythons have a limit of their own.
        load_recipe(str(tmp_path / "a.toml"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text"))


def tokenizer_with(model, **parts):
    source = json.loads(model.metadata[HUGGING_FACE]) | parts
    assert not is_ordinary(source)
    return Tokenizer(replace(model, metadata=model.metadata | {HUGGING_FACE: json.dumps(source)}))


def splitting(pattern, times=1):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*times * [split], BYTE_LEVEL]}}


def doubling(times):
    step = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
    return {"normalizer": {"type": "Sequence", "normalizers": times * [step]}}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (splitting(r"(a|a){1,17}(?=b)\1|.", 30), ENDS),
        (doubling(60), ENDS),
        (doubling(5), "more than 16 tokens for each byte"),
    ],
)
def test_a_tokenizer_ends(impatient, model, parts, cause):
    with pytest.raises(MxtileError, match=rf"model\.gguf: .*({cause})"):
        tokenizer_with(model, **parts).encode("a" * 3000 if "pre_tokenizer" in parts else "aaa")


@pytest.mark.parametrize("repeats", [1, 100])
def test_an_unusual_tokenizer_that_is_harmless_works(model, repeats):
    wanted = Tokenizer(model).encode(CORPUS * repeats)
    assert tokenizer_with(model, **splitting("never+")).encode(CORPUS * repeats) == wanted


def test_very_long_added_tokens_are_unusual(model):
    assert not is_ordinary(json.loads(model.metadata[HUGGING_FACE]) | {"added_tokens": [added_token(0, "a" * 10**6)]})


@pytest.mark.parametrize("name", ["llama2", "mistral", "llama3", "qwen2", "gemma3", "granite", "falcon3"])
def test_well_known_tokenizers_need_no_worker(name):
    assert is_ordinary({"added_tokens": [], "model": {}} | FAMILIES[name].parts)

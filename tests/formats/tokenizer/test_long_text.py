import random
from itertools import chain

import pytest

from mxtile.formats.tokenizer import encoding as tokenizer
from mxtile.formats.tokenizer import long_text
from mxtile.formats.tokenizer.bpe import SHORT_TEXT
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.long_text import encode_blocks
from tests.tokenizer_families import AWKWARD, FAMILIES

RUNS = ["=", " ", "a", "3", "日本", "中文。", "\n", "<|im_end|>", "e\u0301"]


@pytest.fixture(scope="module", params=["llama2", "mistral", "llama3", "qwen2", "gemma3", "flags in the config"])
def encode(request, tmp_path_factory):
    encode = Tokenizer(FAMILIES[request.param].write(tmp_path_factory.mktemp("family"))).encode
    encode("a" * (SHORT_TEXT + 1))  # From here on, nothing more is compiled.
    return encode


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 190)
    monkeypatch.setattr(long_text, "OVERLAP", 50)


@pytest.mark.parametrize("seed", range(3))
def test_windows_give_the_ids_of_the_whole(encode, seed):
    rng = random.Random(seed)
    blocks = [rng.choice([rng.choice(AWKWARD), rng.choice(RUNS) * rng.randrange(150)]) for _ in range(60)]
    assert list(chain(*encode_blocks(encode, blocks))) == encode("".join(blocks))


@pytest.mark.parametrize("unit", ["=", "3", "日本"])
def test_the_first_ids_of_an_unbroken_run_need_only_its_start(encode, unit):
    blocks = iter([unit * 100] * 100)
    first = next(encode_blocks(encode, blocks))
    assert first and first == encode(unit * 10_000)[: len(first)]
    assert len(list(blocks)) > 90


def test_a_very_long_text_is_encoded_in_windows(encode, monkeypatch):
    whole = encode(text := "".join(AWKWARD) * 3)
    monkeypatch.setattr(tokenizer, "LONG_TEXT", 300)
    assert encode(text) == whole

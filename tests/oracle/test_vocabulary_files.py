"""tokenizer.model, tekken.json and tiktoken.model, as mxtile reads them and as their own libraries do."""

import shutil
from importlib.resources import files

import pytest

from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.formats.tokenizer.export import llama_cpp_obstacle
from tests.formats.tokenizer.test_vocabulary_files import opened, write_tiktoken
from tests.tokenizer_families import AWKWARD

pytestmark = pytest.mark.oracle

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{first}{_LOWER}{second}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for first, second in ("*+", "+*")
)
KIMI = "|".join((r"[\p{Han}]+", *_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"))


@pytest.fixture
def texts(prose):
    return [*AWKWARD, " a", "camelCase HTTPServer中文abc", prose.read_text(encoding="utf-8")]


def of_mistral(name):
    """mistral_common ships the vocabularies of Mistral's models."""
    return files("mistral_common") / "data" / name


def assert_same_ids(model, encode, texts):
    (ours := Tokenizer(model)).warm_up()
    for text in texts:
        assert (ids := ours.encode(text)) == encode(text), text[:80]
        assert Detokenizer(ours, starts_text=True).add(ids).replace("▁", " ") == text.replace("▁", " ")


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_mistrals_sentencepiece(tmp_path, texts, name):
    from sentencepiece import SentencePieceProcessor

    theirs = SentencePieceProcessor(str(shutil.copy(of_mistral(name), tmp_path / "tokenizer.model")))
    model = opened(tmp_path, theirs.vocab_size())
    assert_same_ids(model, theirs.encode, texts)
    assert (Tokenizer(model).bos, Tokenizer(model).stop_ids) == (theirs.bos_id(), {theirs.eos_id()})
    assert llama_cpp_obstacle(model.metadata) is None


def test_sentencepiece_in_gemmas_manner(tmp_path, prose, texts):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    SentencePieceTrainer.train(
        input=prose,
        model_prefix=tmp_path / "tokenizer",
        vocab_size=900,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        user_defined_symbols=["▁▁", "▁▁▁", "\n", "\n\n", "he"],
        bos_piece="<bos>",
        minloglevel=2,
    )
    theirs, model = SentencePieceProcessor(str(tmp_path / "tokenizer.model")), opened(tmp_path, 900)
    assert_same_ids(model, theirs.encode, texts)
    assert Tokenizer(model).bos == theirs.piece_to_id("<bos>")


def test_tekken(tmp_path, texts):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    theirs = Tekkenizer.from_file(shutil.copy(of_mistral("tekken_240911.json"), tmp_path / "tekken.json"))
    model = opened(tmp_path, theirs.n_words)
    assert_same_ids(model, lambda text: theirs.encode(text, bos=False, eos=False), texts)
    assert model.metadata["tokenizer.ggml.tokens"][:1000] == list(map(theirs.id_to_piece, range(1000)))
    assert (model.metadata["tokenizer.ggml.pre"], llama_cpp_obstacle(model.metadata)) == ("tekken", None)


def test_tiktoken_with_kimis_pattern(tmp_path, texts):
    import tiktoken

    runs = [text.encode() for text in texts[:-1]]
    longer = {run[at : at + size] for run in runs for size in range(2, 7) for at in range(len(run) - size + 1)}
    tokens = [*(bytes([byte]) for byte in range(256)), *sorted(longer, key=lambda token: (len(token), token))]
    write_tiktoken(tmp_path, tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens={})
    assert_same_ids(opened(tmp_path, len(tokens) + 256), theirs.encode, texts)

from dataclasses import replace
from string import ascii_uppercase

import numpy as np
import pytest

from mxtile.formats.tokenizer.keys import CHAT_TEMPLATE
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.recipes.calibration import texts
from mxtile.recipes.calibration.texts import Texts
from mxtile.runtime.generation.sampling import Sampling
from mxtile.runtime.model import Model
from tests.native.programs import open_sequences


@pytest.fixture
def model(tiny_gguf):
    return Model.load(tiny_gguf)


@pytest.fixture
def without_passages(monkeypatch):
    monkeypatch.setattr(texts, "_passages", lambda *arguments: np.empty((0, 256), np.int32))


def completed(found, model, threads):
    ids = np.zeros((found.tokens // found.length, found.length), np.int32)
    assert sum(found.complete(ids, model.program, threads, model.file.path)) == found.generated * found.length
    return ids


def spelled(found, ids):
    return b"".join(map(found.tokenizer.token_bytes, ids.tolist())).decode(errors="replace")


def test_a_long_file_is_sampled_from_end_to_end_and_passages_add_their_share(model, tmp_path):
    (path := tmp_path / "long.txt").write_text("".join(letter * 20_000 for letter in ascii_uppercase))
    found = Texts.of(model.file, str(path), 8192)
    assert (found.given.shape, found.generated, found.tokens) == ((32, 256), 0, 8192)
    assert "".join(spelled(found, ids[128:129]) for ids in found.given[:26]) == ascii_uppercase
    assert (found.given[26:] == Texts.of(model.file, "self", 1536).given).all()


def test_a_monotonous_file_mostly_gives_way_to_the_passages(model, tmp_path, caplog):
    (path := tmp_path / "dull.txt").write_text("A" * 50_000)
    found = Texts.of(model.file, str(path), 4096)
    assert ["AAAA" in spelled(found, ids) for ids in found.given] == [True] * 3 + [False] * 13
    assert "different tokens" in caplog.text


def test_the_model_writes_only_what_the_passages_lack_and_effort_asks_for_more(model):
    usual, doubled, long = (
        Texts.of(model.file, "self", None),
        Texts.of(model.file, "self", None, 2),
        Texts.of(model.file, "self", 16384),
    )
    assert (usual.generated, doubled.tokens, long.tokens) == (0, 2 * usual.tokens, 16384)
    assert len(long.given) > 32 and long.generated and len(np.unique(long.given, axis=0)) == len(long.given)
    assert "assistant\n" in spelled(usual, usual.given.ravel())


def test_own_texts_are_repeatable_varied_and_include_chat(model, without_passages):
    found = Texts.of(model.file, "self", 1024)
    ids, again = (completed(found, model, threads) for threads in (1, 2))
    assert ids.shape == (4, 256) and (ids == again).all()
    assert len({tuple(row[-20:]) for row in ids}) == 4
    assert not set(ids.ravel().tolist()) & set(found.tokenizer.padding_ids(400))
    assert spelled(found, ids[1]).startswith("user\nI have rice")


def test_each_text_is_continued_as_if_it_were_alone(model, monkeypatch, without_passages):
    monkeypatch.setattr(texts, "SAMPLING", Sampling(temperature=0))
    found = Texts.of(model.file, "self", 768)
    ids, start = completed(found, model, 1)[2].tolist(), len(found.openings[2])
    with open_sequences(select_backend(activation_dtype="fp8"), model.program, Limits(256, 1)) as engine:
        greedy = [int(np.argmax(engine.forward([token], at)[0, :299])) for at, token in enumerate(ids[: start + 5])]
    assert ids[start : start + 5] == greedy[start - 1 : start + 4]


@pytest.mark.parametrize(
    ("template", "chat"),
    [("{{ strftime_now('%d %b %Y, %H:%M:%S') }}", "25 Dec 2026, 00:00:00"), ("{{ 1 / 0 }}", "I have rice")],
)
def test_a_template_sees_no_clock_and_may_fail(model, without_passages, template, chat):
    found = Texts.of(replace(model.file, metadata={**model.file.metadata, CHAT_TEMPLATE: template}), "self", 512)
    assert spelled(found, np.array(found.openings[1])).startswith(chat)

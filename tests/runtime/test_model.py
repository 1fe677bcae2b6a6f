from dataclasses import replace

import numpy as np
import pytest

from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.runtime.model import REPLY_ROOM, Model
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.runtime.scripted import scripted_context
from tests.tiny_models import write_checkpoint


def test_prefill_goes_in_batches_and_asks_for_one_row():
    context, engine = scripted_context()
    with context:
        context.extend(list(range(9)))
    assert engine.calls == [([0, 1, 2, 3], 0, 0), ([4, 5, 6, 7], 4, 0), ([8], 8, 1)]
    assert engine.closed


@pytest.mark.parametrize(
    ("tokens", "kept"), [([1, 2, 3, 4, 5], 3), ([1, 2, 9, 4], 2), ([1, 2, 3], 2), ([1], 0), ([9, 2, 3], 0)]
)
def test_the_common_start_is_kept(tokens, kept):
    context, _ = scripted_context()
    context.extend([1, 2, 3])
    assert context.rewind_for(tokens) == tokens[kept:]
    assert context.tokens == tokens[:kept]


def test_a_kept_cache_gives_the_logits_of_a_fresh_one(tiny_gguf):
    model, backend, tokens = Model.load(tiny_gguf), select_backend("scalar"), list(range(10, 40))
    with model.open(backend, Limits(64)) as fresh, model.open(backend, Limits(64, batch=7)) as used:
        used.extend([*tokens[:12], 99, 98, 97])
        np.testing.assert_allclose(used.extend(used.rewind_for(tokens)), fresh.extend(tokens), atol=2e-3)


@pytest.mark.parametrize(
    ("trained", "asked", "prompt", "reply", "size"),
    [
        (131072, None, 10, None, 10 + REPLY_ROOM),
        (131072, None, 50000, 100, 50100),
        (2048, None, 2000, 100, 2048),
        (2048, 0, 10, 5, 2048),
        (2048, 4096, 3000, 5, 4096),
    ],
)
def test_context_size(tiny_gguf, trained, asked, prompt, reply, size):
    model = Model.load(tiny_gguf)
    assert Model(model.file, model.program, trained).context_size(asked, prompt, reply) == size


@pytest.mark.parametrize(("asked", "size"), [(None, 256), (16, 16)])
def test_a_prompt_longer_than_the_context(tiny_gguf, asked, size):
    with pytest.raises(MxtileError, match=f"prompt of 257 tokens is longer than the context of {size}"):
        Model.load(tiny_gguf).context_size(asked, 257, None)


@pytest.mark.parametrize(
    ("key", "value"),
    [("tokenizer.chat_template", np.arange(3)), ("tokenizer.ggml.tokens", 5), ("tokenizer.ggml.add_bos_token", ["a"])],
)
def test_a_tokenizer_key_of_the_wrong_kind_is_named(tiny_gguf, key, value):
    file = Model.load(tiny_gguf).file
    with pytest.raises(MxtileError, match=f"{key} should be"):
        Model.of(replace(file, metadata={**file.metadata, key: value}))


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return Model.of(open_source(str(write_checkpoint(tmp_path_factory.mktemp("recurrent"), "qwen35"))))


def fresh_logits(model, tokens):
    with model.open(select_backend("scalar"), Limits(256, batch=16)) as context:
        return context.extend(tokens).copy()


@pytest.mark.parametrize("length", [0, 1, 30, 47, 48, 55, 60, 99])
def test_a_recurrent_model_rewinds_to_any_length(recurrent, length):
    tokens = list(range(10, 70))
    with recurrent.open(select_backend("scalar"), Limits(256, batch=16)) as context:
        context.extend(tokens)
        context.rewind(length)
        assert context.tokens == tokens[:length]
        np.testing.assert_array_equal(context.extend([5]), fresh_logits(recurrent, [*tokens[:length], 5]))


@pytest.mark.parametrize(
    ("batch", "prompt", "common", "kept"), [(16, 48, 44, 44), (16, 49, 45, 45), (3, 49, 45, 36), (16, 48, 31, 0)]
)
def test_a_recurrent_model_resumes_near_the_end_of_the_last_prompt(recurrent, batch, prompt, common, kept):
    """As in a chat whose template rewrites the end of that prompt, and the reply."""
    first, second = list(range(10, 10 + prompt)), [*range(10, 10 + common), *range(200, 230)]
    with recurrent.open(select_backend("scalar"), Limits(256, batch)) as context:
        context.extend(context.rewind_for(first))
        for token in range(100, 120):
            context.extend([token])
        assert context.rewind_for(second) == second[kept:]
        np.testing.assert_array_equal(context.extend(second[kept:]), fresh_logits(recurrent, second))
        context.extend([1] * 20)
        assert len(context.rewind_for([*second[:-3], 7])) <= 16

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.errors import MxtileError
from mxtile.native.backends import select_backend
from mxtile.native.program import Limits
from mxtile.runtime.model import REPLY_ROOM, Model
from tests.runtime.scripted import scripted_context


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

"""transformers pins an older `tokenizers` than users get, so its answers are compared with this one's too."""

import json

import pytest

from tests.tokenizer_families import FAMILIES, STORED_DIGESTS, digests, our_texts


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_streamed_text_are_those_of_transformers(tmp_path, name):
    found = our_texts(FAMILIES[name].write(tmp_path), FAMILIES[name].texts)
    assert digests(found).split() == json.loads(STORED_DIGESTS.read_text())[name].split()

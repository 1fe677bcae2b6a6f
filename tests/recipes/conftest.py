import pytest

from mxtile.recipes.calibration import texts


@pytest.fixture(scope="module")
def one_tokenizer():
    """For many calibrations of tiny models, half of whose time would go into tokenizing the same passages."""
    passages, known = texts._passages, {}

    def once(tokenizer, write_chat, *shape):
        if shape not in known:
            known[shape] = passages(tokenizer, write_chat, *shape)
        return known[shape]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "_passages", once)
        yield

import pytest

from mxtile.recipes.calibration import texts


@pytest.fixture(scope="module")
def one_tokenizer():
    """For many calibrations of tiny models, half of whose time would go into tokenizing the same openings."""
    openings, known = texts._openings, []

    def once(*arguments):
        known[:] = known or openings(*arguments)
        return known

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "_openings", once)
        yield

import pytest

from tests.oracle.texts import CALIBRATION, EVALUATION, write_text


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("prose") / "prose.txt", EVALUATION)


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    return str(write_text(tmp_path_factory.mktemp("calibration") / "calibration.txt", CALIBRATION))

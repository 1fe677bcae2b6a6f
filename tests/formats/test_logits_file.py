import struct

import numpy as np
import pytest

from mxtile.formats import logits_file
from mxtile.formats.logits_file import LogitsFile
from mxtile.system.errors import MxtileError

TOKENS = np.int32([[0, 1, 2, 1, 0], [2, 2, 1, 0, 1]])


def record(scale=1e-4, minimum=-7.0, codes=(0, 65535, 30000)):
    return struct.pack("<ff3H2x", scale, minimum, *codes)


def whole(last=None):
    """Two chunks of five tokens, each with two records over a vocabulary of three."""
    return b"_logits_" + struct.pack("<13i", 5, 3, 2, *TOKENS.ravel()) + 3 * record() + (last or record())


def test_the_bytes(tmp_path):
    path = tmp_path / "a.kld"
    path.write_bytes(whole(record(16 / 65535, -16.5)))
    file = LogitsFile.open(path)
    assert (file.vocabulary, file.tokens.tolist()) == (3, TOKENS.tolist())
    assert whole().startswith(logits_file.header(TOKENS, 3))
    logs, cut = logits_file.decode(file.read(2, 2), 3)
    np.testing.assert_allclose(logs, [[-7, -0.4465, -4], [-16.5, -0.5, -9.1757]], atol=1e-4)
    assert cut.tolist() == [[False, False, False], [True, False, False]]


def test_only_what_lies_far_down_and_does_not_follow_is_cut_off():
    logs = np.float32([[-0.5, -1, -23, -40, -50], [-0.5, -1, -23, -40, -50], [-1.6] * 5, [0, -1, -2, -3, -20]])
    found, cut = logits_file.decode(logits_file.encode(logs, np.int32([0, 3, 0, 4])), 5)
    assert np.argwhere(cut).tolist() == [[0, 3], [0, 4], [1, 4]]
    np.testing.assert_allclose(found[~cut], logs[~cut], atol=3.1e-4)
    assert (found[cut] > logs[cut]).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"_logits_\0\2\0\0", "claims 0 chunks"),
        (b"GGUF" + whole()[4:], "does not start"),
        (whole()[:-1], "has 123 bytes, and its header calls for 124"),
        (b"_logits_" + struct.pack("<3i", 1 << 24, 1 << 22, 2**31 - 1), "has 20 bytes"),
        *[(whole(record(*start)), "no probabilities") for start in [(np.nan, -7), (1e-4, 3), (0, 0), (1e-4, -50)]],
    ],
    ids=range(8),
)
def test_damage_is_named(tmp_path, data, cause):
    (tmp_path / "a.kld").write_bytes(data)
    with pytest.raises(MxtileError, match=rf"a\.kld.*{cause}"):
        LogitsFile.open(tmp_path / "a.kld").read(0, 4)

"""What the fuzzers have found, each in its smallest form."""

from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_reader import open_gguf
from mxtile.formats.imatrix import read_importance
from mxtile.formats.rows import from_values
from mxtile.formats.table import MXFP6
from mxtile.runtime.architectures import build_program
from tests.gguf_edits import block_tensor, random_blocks, write_tensors

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NORM = "output_norm.weight"


@pytest.fixture
def model(tiny_gguf):
    return open_gguf(tiny_gguf)


def with_tensors(model, *tensors):
    return replace(model, tensors={**model.tensors, **{tensor.name: tensor for tensor in tensors}})


def huge(name, size):
    return from_values(name, np.full(size, 3e38, np.float32))


def test_an_array_as_the_type_of_an_importance_matrix(model, tmp_path):
    with pytest.raises(MxtileError, match="not an importance matrix"):
        read_importance(write_tensors(tmp_path / "a", metadata={"general.type": np.int32([1, 2])}), model)


@pytest.mark.parametrize(
    "tensors",
    [
        (huge(NORM, 128), huge("output_norm.scale", 1)),
        (replace(block_tensor(NORM, MXFP6, *random_blocks(MXFP6, (1, 128), 254, 255)), shape=(128,)),),
    ],
)
def test_finite_numbers_whose_product_is_not(model, tensors):
    with pytest.raises(MxtileError, match=f"{NORM} holds NaN or infinity"):
        build_program(with_tensors(model, *tensors))

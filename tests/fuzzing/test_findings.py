"""What the fuzzers have found, each in its smallest form."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.gguf.imatrix import read_importance
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.progress import silent
from mxtile.formats.quant.table import MXFP6
from mxtile.formats.rows import from_values
from mxtile.formats.settings import Watched
from mxtile.recipes.parallel import Workers
from mxtile.recipes.planning.plan import make_plan
from mxtile.recipes.planning.recipe import load_recipe
from mxtile.recipes.rounding.encoding import Encoder
from mxtile.runtime.architectures import ARCHITECTURES, build_program
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.fuzzing.originals import Originals
from tests.gguf_edits import block_tensor, random_blocks, write_tensors
from tests.runtime.variants import VARIANTS, write_variant
from tests.tiny_models import load_weights, save_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NORM, MATRIX = "output_norm.weight", "blk.0.attn_q.weight"
SIGNALLING_NAN = np.uint32([0x7F800001]).view(np.float32)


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


def test_a_signalling_nan_in_a_gain(model):
    with pytest.raises(MxtileError, match=f"{NORM} holds NaN or infinity"):
        build_program(with_tensors(model, from_values(NORM, np.resize(SIGNALLING_NAN, 128))))


def test_a_signalling_nan_as_a_checkpoints_divisor(mxtile, tmp_path):
    weights = load_weights(folder := Originals(tmp_path).quantized("compressed"))
    save_weights(folder, weights | {"model.layers.0.self_attn.q_proj.weight_global_scale": SIGNALLING_NAN})
    outcome = mxtile("quantize", folder, "--calibration", "none", "-o", tmp_path / "a.gguf")
    assert outcome.status == 1 and "weight scale that is negative or not finite" in outcome.err


def test_a_gain_that_yarn_makes_infinite(tmp_path):
    model = open_source(str(write_variant(tmp_path, "qwen3-yarn-biased")))
    with pytest.raises(MxtileError, match=r"attn_q_norm\.weight holds NaN or infinity"):
        build_program(with_tensors(model, huge("blk.0.attn_q_norm.weight", 64)))


@pytest.mark.parametrize("name", VARIANTS)
def test_an_array_under_any_key_that_an_architecture_reads(tmp_path, name):
    model = open_source(str(write_variant(tmp_path, name)))
    architecture = next(each for each in ARCHITECTURES if each.name == model.metadata["general.architecture"])
    architecture.build(replace(model, metadata=(watched := Watched(model.metadata))))
    may_pass = (
        "recurrent_layers",
        "sliding_window_pattern",
        "dimension_sections",
        "ple.layers",
        "compress_ratios",
    )  # These are lists.
    keys = sorted(key for key in watched.read if not key.endswith(may_pass))
    assert len(keys) > 10
    for key, array in itertools.product(keys, (np.int32([]), np.float32([1, 2]), ["a", "b"])):
        with pytest.raises(MxtileError):
            build_program(replace(model, metadata={**model.metadata, key: array}))


def test_a_rope_frequency_past_the_range_of_f32(model):
    tiny = dict.fromkeys(("llama.rope.freq_base", "llama.rope.scaling.factor"), 1e-30)
    with pytest.raises(MxtileError, match="infinite frequency"):
        build_program(replace(model, metadata={**model.metadata, **tiny}))


@pytest.mark.parametrize(("scales", "weight_scale"), [((254, 255), 1.0), ((140, 141), 3e38)], ids=["block", "weight"])
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])
def test_a_matrix_whose_scales_make_it_infinite(model, scales, weight_scale, recipe):
    matrix = block_tensor(MATRIX, MXFP6, *random_blocks(MXFP6, model.tensors[MATRIX].shape, *scales), weight_scale)
    changed = replace(with_tensors(model, matrix), parts=())
    with pytest.raises(MxtileError, match=f"{MATRIX}.* NaN or infinity"), Workers(1) as workers:
        list(Encoder(make_plan(changed, load_recipe(recipe), "tile")).data(workers, silent))


def written(model, folder, *scales, **header):
    matrix = block_tensor(MATRIX, MXFP6, *random_blocks(MXFP6, model.tensors[MATRIX].shape, *scales), **header)
    metadata = {key: value for key, value in model.metadata.items() if "checksum" not in key}
    return write_tensors(folder / "a.gguf", *with_tensors(model, matrix).tensors.values(), metadata=metadata)


@pytest.mark.parametrize(("scales", "weight_scale"), [((1, 255), 1.0), ((1, 200), 3e38)], ids=["block", "weight"])
def test_exporting_weights_from_tiny_to_infinite(mxtile, model, tmp_path, scales, weight_scale):
    path = written(model, tmp_path, *scales, weight_scale=weight_scale)
    assert not mxtile("repack", path, "--layout", "ggml", "-o", tmp_path / "b.gguf", "--json").json()["lossless"]


def test_an_input_scale_whose_range_is_infinite(mxtile, model, tmp_path):
    outcome = mxtile("run", written(model, tmp_path, input_scale=3e38), "-p", "a", "-n", 1, "--activations", "fp8")
    assert outcome.status == 1 and "not finite" in outcome.err

import numpy as np
import pytest

from mxtile.formats.gguf.imatrix import read_importance
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.importance_files import importance_for, write_importance, write_older_importance
from tests.tiny_models import write_checkpoint

UP = "blk.0.ffn_up_exps.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_source(str(write_checkpoint(tmp_path_factory.mktemp("moe"), "granitemoe")))


@pytest.mark.parametrize("write", [write_importance, write_older_importance])
def test_both_forms_give_each_expert_its_own_importance(model, tmp_path, write):
    sums = importance_for(model) | {"output.weight": np.arange(128, dtype=np.float32)[None]}
    sums[UP][2] = 0
    found = read_importance(write(tmp_path / "m", sums), model)
    np.testing.assert_allclose(found[UP][1], sums[UP][1] / sums[UP][1].mean(), rtol=1e-6)
    assert (found[UP][2] == 1).all()
    assert found["token_embd.weight"][0, -1] == 2


def test_stacked_matrices_share_an_entry_and_a_draft_head_needs_none(tmp_path):
    model = open_source(str(write_checkpoint(tmp_path, "qwen35")))
    sums = {name: values for name, values in importance_for(model).items() if name.startswith("blk.1.")}
    sums["blk.0.attn_qkv_gate.weight"] = np.arange(128, dtype=np.float32)[None]
    found = read_importance(write_importance(tmp_path / "m", sums), model)
    assert found["blk.0.attn_qkv.weight"][0, -1] == found["blk.0.attn_gate.weight"][0, -1] == 2


def test_an_expert_that_was_never_counted_is_uniform(model, tmp_path):
    path = write_importance(tmp_path / "m", importance_for(model), {UP: [5, 0, 5, 5, 5]})
    assert (read_importance(path, model)[UP] == 1).all(axis=1).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize(
    "other",
    [
        {"hidden_size": 64},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"num_local_experts": 4},
        {"architecture": "llama"},
    ],
)
def test_another_models_is_refused(model, tmp_path, other):
    theirs = open_source(str(write_checkpoint(tmp_path / "other", **{"architecture": "granitemoe"} | other)))
    with pytest.raises(MxtileError, match="of another model"):
        read_importance(write_importance(tmp_path / "m", importance_for(theirs)), model)


def test_what_is_damaged_or_no_importance_matrix_is_refused(model, tmp_path, tiny_gguf):
    whole = write_older_importance(tmp_path / "m", sums := importance_for(model)).read_bytes()
    for content in (b"", b"some text, and no matrix", whole[:-100], b"\xff" * 64):
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(MxtileError, match="not an importance matrix"):
            read_importance(tmp_path / "m", model)
    sums[UP][0, 0] = np.nan
    causes = {
        tiny_gguf: "not an importance",
        tmp_path / "none": "cannot read",
        write_importance(tmp_path / "n", sums): "finite",
    }
    for path, cause in causes.items():
        with pytest.raises(MxtileError, match=cause):
            read_importance(path, model)

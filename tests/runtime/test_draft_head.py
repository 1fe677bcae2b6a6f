"""Qwen3.5's multi-token prediction, which transformers does not run."""

import logging

import numpy as np
import pytest

from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.native.sequences import Sequences
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.native.programs import relative_error
from tests.native.reference import sigmoid, silu, softmax
from tests.runtime.variants import TOKENS, write_variant
from tests.tiny_models import edit_config, load_weights, save_weights


def draft_by_hand(weights, tokens, hidden):
    """From the checkpoint's own tensors, with nothing of mxtile's. Returns the logits and the head's hidden states."""
    weights, count = {name: values.astype(np.float64) for name, values in weights.items()}, len(tokens)

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * (1 + weights[f"mtp.{name}.weight"])

    def times(x, name):
        return x @ weights[f"mtp.layers.0.{name}.weight"].T

    def turned(x):
        pairs = (x[..., :8] + 1j * x[..., 8:16]) * np.exp(
            1j * np.arange(count)[:, None, None] / 1e4 ** (np.arange(8) / 8)
        )
        return np.concatenate([pairs.real, pairs.imag, x[..., 16:]], -1)

    def network(x, name):
        return times(silu(times(x, name + ".gate_proj")) * times(x, name + ".up_proj"), name + ".down_proj")

    def experts(x):
        shares = softmax(times(x, "mlp.gate"))
        shares *= shares >= np.sort(shares)[:, -3, None]
        gate, up = np.split(np.einsum("erc,tc->ter", weights["mtp.layers.0.mlp.experts.gate_up_proj"], x), 2, -1)
        each = np.einsum("erc,tec->ter", weights["mtp.layers.0.mlp.experts.down_proj"], silu(gate) * up)
        shared = sigmoid(times(x, "mlp.shared_expert_gate")) * network(x, "mlp.shared_expert")
        return np.einsum("te,ter->tr", shares / shares.sum(-1, keepdims=True), each) + shared

    table = weights["model.embed_tokens.weight"]
    joined = np.hstack([norm(table[tokens], "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")])
    stream = joined @ weights["mtp.fc.weight"].T
    x = norm(stream, "layers.0.input_layernorm")
    query, gate = np.split(times(x, "self_attn.q_proj").reshape(count, 4, 128), 2, -1)
    key, value = (times(x, f"self_attn.{part}_proj").reshape(count, 2, 64).repeat(2, 1) for part in "kv")
    query, key = turned(norm(query, "layers.0.self_attn.q_norm")), turned(norm(key, "layers.0.self_attn.k_norm"))
    shares = softmax(np.where(np.tri(count), np.einsum("thd,shd->hts", query, key) / 8, -np.inf))
    stream += times((np.einsum("hts,shd->thd", shares, value) * sigmoid(gate)).reshape(count, -1), "self_attn.o_proj")
    x = norm(stream, "layers.0.post_attention_layernorm")
    stream += experts(x) if "mtp.layers.0.mlp.gate.weight" in weights else network(x, "mlp")
    return norm(stream, "norm") @ weights.get("lm_head.weight", table).T, norm(stream, "norm")


def opened(folder, **options):
    return Model.of(open_source(str(folder))).open(select_backend("scalar"), Limits(32), **options)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_head_gives_what_the_checkpoints_tensors_do(tmp_path, name):
    weights = load_weights(write_variant(tmp_path, name))
    with opened(tmp_path, draft=True) as context:
        logits, hidden = context.forward([Span(TOKENS[:-1], 0, len(TOKENS) - 1)]), context.hidden
        head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).astype(np.float32)
        assert relative_error(hidden @ head.T, logits) < 1e-5
        draft, found = Sequences(context.sequences.engine, context.programs.head), []
        for start, stop in ((0, 20), (20, 21), (21, 23)):
            span, inputs = (
                Span(TOKENS[1:][start:stop], start, stop - start),
                {draft.program.inputs[0]: hidden[start:stop]},
            )
            found.append([rows.copy() for rows in draft.run([span], inputs).values()])
    for ours, wanted in zip(
        map(np.concatenate, zip(*found, strict=True)), draft_by_hand(weights, TOKENS[1:], hidden), strict=True
    ):
        assert relative_error(ours, wanted) < 2e-3  # for the F16 cache


@pytest.fixture
def folder(tmp_path):
    return write_variant(tmp_path, "qwen35")


@pytest.mark.parametrize("outputs", [0, 1, 3, 24])
def test_hidden_states_need_no_logits_and_change_none(folder, outputs):
    with opened(folder) as plain, opened(folder, draft=True) as context:
        context.forward([Span(TOKENS, 0, 24)])
        every = context.hidden.copy()
        spans = [Span(TOKENS, 0, outputs)]
        np.testing.assert_array_equal(context.forward(spans), plain.forward(spans))
        np.testing.assert_array_equal(context.hidden, every)


def test_inputs_of_the_wrong_shape_are_refused(folder):
    rows = np.zeros((2, 128), np.float32)
    with opened(folder, draft=True) as context:
        draft = Sequences(context.sequences.engine, context.programs.head)
        (given,) = draft.program.inputs
        for sequences, inputs in ((context.sequences, {given: rows[:1]}), (draft, {}), (draft, {given: rows})):
            with pytest.raises(ValueError, match="takes the inputs"):
                sequences.run([Span([1], 0)], inputs)
    with pytest.raises(ValueError, match="closed"):
        draft.run([Span([1], 0)], {given: rows[:1]})


def without(folder, start):
    save_weights(folder, {name: values for name, values in load_weights(folder).items() if not name.startswith(start)})


def test_the_weights_decide_whether_there_is_a_head(folder, caplog):
    def blocks():
        model = open_source(str(folder))
        return (
            model.metadata["qwen35.block_count"],
            model.metadata.get("qwen35.nextn_predict_layers"),
            Model.of(model).has_draft,
        )

    edit_config(folder, "mtp_num_hidden_layers")
    assert blocks() == (3, 1, True)
    edit_config(folder, mtp_num_hidden_layers=1)
    without(folder, "mtp.")
    with caplog.at_level(logging.INFO):
        assert blocks() == (2, None, False)
    assert "no mtp tensors" in caplog.text
    with pytest.raises(MxtileError, match="has no draft head"):
        opened(folder, draft=True)


def test_half_a_head_is_an_error(folder):
    without(folder, "mtp.fc")
    with pytest.raises(MxtileError, match=r"lacks the tensor mtp\.fc\.weight"):
        open_source(str(folder))

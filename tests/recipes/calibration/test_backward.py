"""Gradients against finite differences of the float64 reference."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.rows import from_values
from mxtile.native.operands import Weight
from mxtile.native.ops import Attention, EmbedNgrams, Rope
from mxtile.recipes.calibration import attention
from mxtile.recipes.calibration.backward import Backward, probe_logits
from mxtile.recipes.calibration.stages import Runner, cut_into_stages, joined, taken_apart
from mxtile.recipes.calibration.stand_in import transposed
from mxtile.recipes.calibration.tuning import GainGradients
from mxtile.recipes.parallel import Workers
from mxtile.runtime.architectures import build_program
from mxtile.runtime.sources import open_source
from tests.native import reference
from tests.native.weights import exact_values, plain_weight
from tests.runtime.variants import VARIANTS
from tests.tiny_models import write_checkpoint

LENGTH, TEXTS = 12, 2
SLOW = ("granitehybrid", "nemotronmoe-latent", "gptoss", "gemma2", "gemma4", "gemma4moe", "deepseekmoe", "qwen4moe")


class WeightGradients(GainGradients):
    def __init__(self, program, tokens):
        super().__init__()
        self.found, self.rows = defaultdict(float), defaultdict(lambda: tokens)
        for op in (op for op in program.ops if isinstance(op, EmbedNgrams)):
            self.rows[op.table] = np.ravel([reference.ngram_rows(op, text) for text in np.reshape(tokens, (TEXTS, -1))])

    def product(self, weights, expert, inputs, gradients):
        for weight, gradient in zip(weights, gradients, strict=True):
            self.found[weight.name, expert] += gradient.T @ inputs

    def expert_output(self, weight, expert, inputs, gradient):
        self.product([weight], expert, inputs, [gradient])

    def lookup(self, table, gradient):
        self.found[table.name, 0] += np.eye(table.rows)[self.rows[table]].T @ gradient


def split_rope(program):
    def split(op):
        return replace(op, rope=Rope(op.rope.frequencies[:-2], False), window=5) if isinstance(op, Attention) else op

    return replace(program, ops=tuple(map(split, program.ops)))


@pytest.mark.parametrize(
    ("architecture", "edit"),
    [
        ("llama", split_rope),
        *((name, lambda p: p) for name in ("llama", "granitemoe", "qwen3moe", "qwen35moe", "gemma3-soft-cap", "olmo2")),
        *(pytest.param(name, lambda p: p, marks=pytest.mark.oracle) for name in SLOW),
        *((name, lambda p: p) for name in ("nemotron", "ministral3", "phi3-short-rope", "lfm2")),
    ],
)
def test_every_matrix_and_norm_gets_the_true_gradient(tmp_path, monkeypatch, architecture, edit):
    monkeypatch.setattr(reference, "CACHE_TYPE", np.float64)
    monkeypatch.setattr(attention, "QUERIES", 5)
    model, rng = open_source(str(write_checkpoint(tmp_path, **VARIANTS[architecture]))), np.random.default_rng(0)
    program = edit(build_program(model))
    tokens = rng.integers(program.vocabulary, size=TEXTS * LENGTH).tolist()
    probe = rng.standard_normal((len(tokens), program.logits.width), np.float32)

    stages, runner, observer = cut_into_stages(program), Runner(LENGTH), WeightGradients(program, tokens)
    held, inputs = {stages[0].stream: np.zeros((len(tokens), stages[0].stream.width), np.float32)}, []
    for stage in stages:
        inputs.append(joined(held, stage.inputs))
        values = runner.values(stage, inputs[-1].copy(), tokens)
        held |= {buffer: values[buffer] for buffer in stage.outputs}
    weights = program.operands(Weight)
    transposes = {(w.name, e): plain_weight(values.T) for w in weights for e, values in enumerate(exact_values(w))}
    gradients = {buffer: np.zeros_like(values) for buffer, values in held.items()}
    for stage, own in zip(reversed(stages), reversed(inputs), strict=True):
        after = (lambda logits: probe) if stage is stages[-1] else joined(gradients, stage.outputs)
        found = taken_apart(Backward(runner, transposes, observer).through(stage, own, after), stage.inputs)
        gradients |= found | {buffer: gradients[buffer] + found[buffer] for buffer in stage.takes}

    def loss(name, values):
        others = {other: tensor for other, tensor in model.tensors.items() if tensor not in model.siblings(name)}
        moved = edit(build_program(replace(model, tensors=others | {name: from_values(name, values)})))
        texts = np.reshape(tokens, (TEXTS, LENGTH))
        return (np.concatenate([reference.reference_logits(moved, text) for text in texts]) * probe).sum()

    first_of_each_kind = {re.sub(r"\d+", "", weight.name): weight for weight in reversed(weights)}
    for weight in first_of_each_kind.values():
        values = model.values(weight.name)
        up, down = (
            values + sign * step for step in [rng.standard_normal(values.shape, np.float32) * 1e-5] for sign in (1, -1)
        )
        terms = np.array(
            [
                observer.found[weight.name, e] * part
                for e, part in enumerate((up - down).reshape(weight.experts, weight.rows, -1))
            ]
        )
        wanted = loss(weight.name, up) - loss(weight.name, down)
        assert terms.sum() == pytest.approx(wanted, abs=0.01 * float(np.linalg.norm(terms))), weight.name

    gains = {name for name, tensor in model.tensors.items() if "norm" in name and len(tensor.shape) == 1}
    gains -= {name for name in gains if "indexer" in name}
    assert observer.totals.keys() == gains - model.draft_tensors
    for name in {re.sub(r"\d+", "", name): name for name in observer.totals}.values():
        values = model.values(name)
        up, down = (values * np.exp(step) for step in rng.standard_normal((2, len(values)), np.float32) * 1e-4)
        terms = observer.totals[name] * (up - down) / values
        wanted = loss(name, up) - loss(name, down)
        assert terms.sum() == pytest.approx(wanted, abs=0.01 * float(np.linalg.norm(terms))), name


def test_probes_have_the_curvature_of_the_divergence_as_their_covariance():
    logits = np.float32([2, 0.5, -1, 1.5, 0, -200])
    rows = [probe_logits(np.tile(logits, (2, 1)), seed) for seed in range(3000)]
    probes, p = np.concatenate(rows), reference.softmax(logits)
    np.testing.assert_allclose(probes.T @ probes / len(probes), np.diag(p) - np.outer(p, p), atol=0.01)


@pytest.mark.parametrize(("name", "expert"), [("token_embd.weight", 0), ("blk.1.ffn_down_exps.weight", 3)])
def test_a_transposed_copy_is_near_the_matrix_and_padded_with_zeros(tmp_path, monkeypatch, name, expert):
    monkeypatch.setattr("mxtile.formats.rows.SLICE_WEIGHTS", 2048)
    model = open_source(str(write_checkpoint(tmp_path, "granitemoe")))
    values = model.values(name).reshape(-1, *model.tensors[name].shape[-2:])[expert]
    with (
        Workers(2) as workers,
        transposed(model, build_program(model).operands(Weight), tmp_path / "m", workers) as every,
    ):
        (found,) = exact_values(every[name, expert])
    assert np.linalg.norm(found[:, : len(values)] - values.T) < 0.032 * np.linalg.norm(values)
    assert not found[:, len(values) :].any()

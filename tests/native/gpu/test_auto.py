"""`--backend auto` takes a card that gets the model right, and says what has passed on hardware."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from mxtile.native import backends
from mxtile.native.cpu.targets import SCALAR, best_cpu_target
from mxtile.native.gpu import check_programs, model_trial, proof, selfcheck, verdicts
from mxtile.native.gpu.coverage import PADDED_HEAD_SIZES
from mxtile.native.gpu.drivers.driver import OUT_OF_MEMORY, ffi
from mxtile.native.gpu.targets import GFX1102, SM_89, SM_90, SM_120A
from mxtile.native.placement import place
from mxtile.native.program import layers_of, without_experts
from mxtile.recipes.quantize import quantize
from mxtile.runtime.model import Model
from mxtile.system.errors import MxtileError
from mxtile.system.temporary_files import remove_temporaries
from tests.foreign_files import Type, requantize
from tests.native.gpu.backends import backend_fixture
from tests.native.gpu.double import CudaDouble, backends_with, double_for
from tests.native.reference import block_scores
from tests.native.weights import exact_values
from tests.runtime.variants import write_variant
from tests.tiny_models import write_checkpoint

backend = backend_fixture(in_ci=[SM_89])


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "_folder", lambda: tmp_path / "trials")
    return tmp_path / "trials"


@pytest.fixture
def choice(monkeypatch, tiny_gguf, caplog):
    """What `auto` takes in a new process with that card, after a shorter trial, and what it says."""
    for name, value in {"TOKENS": 18, "REPEATED": 2}.items():
        monkeypatch.setattr(model_trial, name, value)

    def choose(double, path=tiny_gguf, **options):
        monkeypatch.setattr(backends, "BACKENDS", backends_with(double))
        caplog.clear()
        with caplog.at_level("INFO"):
            chosen = backends.select_backend(programs=[lambda: Model.load(path).program], **options)
        return "cpu" if chosen.is_cpu else chosen.name, caplog.text

    return choose


def test_a_card_passes_the_whole_trial(backend, tiny_mixture):
    errors = model_trial.try_model(
        backend.device, model_trial.fitting_part(backend.device, Model.load(tiny_mixture).program)
    )
    assert list(errors) == ["decoding", "short batches", "prefill"] and all(0 < e < 0.1 for e in errors.values())


@pytest.mark.oracle
def test_a_pass_is_remembered_by_card_driver_kernels_and_model(choice, monkeypatch, tiny_mixture):
    def is_tried(double, **options):
        name, said = choice(double, **options)
        assert name == "cuda"
        return "Checking Emulated GPU" in said

    assert is_tried(CudaDouble()) and not is_tried(CudaDouble())
    assert is_tried(CudaDouble(version=12080)) and is_tried(CudaDouble(), path=tiny_mixture)
    monkeypatch.setattr(verdicts, "kernels_hash", lambda target: "changed")
    assert is_tried(CudaDouble())


@pytest.mark.oracle
@pytest.mark.parametrize("target", [SM_89, GFX1102], ids=lambda target: target.name)
def test_a_card_that_has_never_run_on_hardware_is_taken(choice, target):
    assert choice(double_for(target))[0] == ("hip" if target.rdna else "cuda")


class WrongInLongChains(CudaDouble):
    """The self-check's chains are too short to show it."""

    def spoil(self, step):
        step.product.scale = -3

    def _launch(self, kernel, grid, threads, shared_bytes, stream, arguments, *rest):
        if kernel.name == "run_chain":
            steps, length = ffi.cast("Chain *", arguments[0]).steps, 0
            while steps[length].kind != 2:
                length += 1
            if length > 8:
                self._enqueue(stream, lambda: self.spoil(steps[length - 2]))
        super()._launch(kernel, grid, threads, shared_bytes, stream, arguments, *rest)


class Unsteady(WrongInLongChains):
    def spoil(self, step):
        step.product.scale *= 1.0001


@pytest.mark.parametrize(
    ("card", "cause"), [(WrongInLongChains, "in decoding, its logits differ"), (Unsteady, "it gave two different")]
)
def test_a_card_that_fails_is_named_and_passed_over(choice, trials, card, cause):
    name, said = choice(card())
    assert name == "cpu" and f"Emulated GPU is not used: {cause}" in said and "--report" in said
    assert choice(again := CudaDouble())[0] == "cpu" and not again.launched
    Path(said.split("delete ")[1].strip()).unlink()
    assert choice(CudaDouble())[0] == "cuda"


@pytest.mark.usefixtures("choice")
@pytest.mark.parametrize("card", [pytest.param(CudaDouble, marks=pytest.mark.oracle), WrongInLongChains])
def test_a_reference_is_saved_only_by_a_card_that_gets_it_right(mxtile, monkeypatch, tmp_path, card):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(card()))
    (text := tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog")
    line = "eval", "--reference", write_checkpoint(tmp_path / "in"), "-f", text, "-c", 8, "--chunks", 1, "--json"
    assert mxtile(*line, "--save-reference", text).status and not verdicts.all_verdicts()
    used = mxtile(*line, "--save-reference", tmp_path / "saved.kld").json()["backend"]
    (verdict,) = verdicts.all_verdicts()
    assert (used == "cuda") == (not verdict["failure"]) == (card is CudaDouble)


@pytest.mark.oracle
@pytest.mark.usefixtures("choice")
@pytest.mark.parametrize("card", [CudaDouble, WrongInLongChains])
def test_ternary_weights_are_converted_once_for_the_trial_and_the_run(mxtile, monkeypatch, tmp_path, card):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(card()))
    folder = write_checkpoint(tmp_path / "in", hidden_size=256, intermediate_size=256)
    path = requantize(quantize(str(folder), tmp_path / "a.gguf", recipe="bf16").output, tmp_path / "t.gguf", Type.TQ2_0)
    line = "run", path, "-p", "the dog", "-n", 3, "--temp", 0, "--json"
    ran = mxtile(*line)
    assert (ran.json()["backend"] == "cuda") == (card is CudaDouble) and ran.err.count("are converted") == 1
    assert ran.json()["tokens"] == mxtile(*line, "--backend", "scalar").json()["tokens"]


def test_a_trial_that_never_ended_counts_as_failed_but_not_one_that_was_interrupted(choice, trials, monkeypatch):
    def interrupted(device, program):
        shutil.copytree(trials, trials.with_name("at the time"))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model_trial, "try_model", interrupted)
        choice(CudaDouble())
    assert not verdicts.all_verdicts()
    shutil.copytree(trials.with_name("at the time"), trials, dirs_exist_ok=True)
    name, said = choice(CudaDouble())
    assert name == "cpu" and "hung or crashed" in said


def test_a_card_that_is_full_is_passed_over_only_this_time(choice):
    taken = CudaDouble()
    taken.failing["cuMemAlloc_v2"] = OUT_OF_MEMORY
    for double, cause in ((CudaDouble(memory=1 << 20), "has only 0 MB of memory to spare"), (taken, "out of memory")):
        name, said = choice(double)
        assert name == "cpu" and cause in said and not verdicts.all_verdicts()


@pytest.mark.oracle
@pytest.mark.parametrize("status", [OUT_OF_MEMORY, 46], ids=["full", "in exclusive use"])
def test_a_card_that_another_program_holds_is_passed_over_only_this_time(choice, status):
    for _ in ("before the trial", "after it"):
        (held := CudaDouble()).failing["cuDevicePrimaryCtxRetain"] = status
        assert choice(held)[0] == "cpu" and choice(CudaDouble())[0] == "cuda"


@pytest.mark.parametrize("bad", [0, 1])
def test_one_bad_card_leaves_the_others(monkeypatch, tiny_gguf, bad):
    gpu, tried = CudaDouble(cards=3).backend(), []

    def require_pass(device, _):
        tried.append(device)
        if len(tried) == bad + 1:
            raise MxtileError("it is wrong")
        return True

    monkeypatch.setattr(verdicts, "require_pass", require_pass)
    monkeypatch.setattr(selfcheck, "check_kernels", lambda *_: None)
    chosen = gpu.automatic(None, [lambda: Model.load(tiny_gguf).program])
    assert len(tried) == 2 - bad
    assert [card.title[-2] for card in chosen.allowed_cards()] == [str(2 - bad), "3"]


@pytest.mark.oracle
@pytest.mark.parametrize("bad", [0, 1])
def test_each_of_two_like_cards_has_its_own_trial(choice, tiny_gguf, bad):
    class OneWrong(WrongInLongChains):
        def _launch(self, *arguments):
            (WrongInLongChains if self._card == bad else CudaDouble)._launch(self, *arguments)

    choice(OneWrong(cards=2))
    chosen = backends.select_backend(programs=[lambda: Model.load(tiny_gguf).program])
    assert [card.title for card in chosen.allowed_cards()] == [f"Emulated GPU (card {2 - bad})"]


def test_amds_like_cards_are_told_apart():
    cards = double_for(GFX1102, cards=["gfx1102"] * 2).backend().all_cards
    assert len({card.device.identity for card in cards}) == 2


def test_a_card_gets_no_experts_untried_and_is_tried_again_with_more_room(monkeypatch, tiny_mixture, extents):
    program, gpu = Model.load(tiny_mixture).program, CudaDouble().backend()
    whole, (_, layer, *_, head) = model_trial.Footprint(gpu.device, [program], model_trial.LIMITS), layers_of([program])
    busy, idle = whole.work_bytes + whole.bytes(head) + whole.bytes(layer) - 1, 1 << 30

    def gets_experts(room):
        """The card is idle again by the time the model is placed."""
        monkeypatch.setattr(model_trial.Footprint, "usable_bytes", room)
        card = gpu.automatic(None, [lambda: program])
        monkeypatch.setattr(model_trial.Footprint, "usable_bytes", idle)
        places = place(card, [program], model_trial.LIMITS).places
        return any(not isinstance(where, backends.CpuBackend) for op, where in places.items() if op.kind == "experts")

    assert list(map(gets_experts, [busy, busy, idle, busy, idle])) == [False, False, True, True, True]
    assert [experts for experts, _ in extents] == [0, 3]


@pytest.fixture
def extents(monkeypatch):
    """Every trial passes at once. This lists their extents."""
    found = []
    monkeypatch.setattr(model_trial, "try_model", lambda _, part: found.append(part.extent) or {})
    monkeypatch.setattr(selfcheck, "check_kernels", lambda *_: None)
    return found


def give_room(monkeypatch, device, program, count, less=0):
    """For the head and the first layers."""
    whole, (_, *layers, head) = model_trial.Footprint(device, [program], model_trial.LIMITS), layers_of([program])
    room = whole.work_bytes + sum(map(whole.bytes, [head, *layers[:count]])) - less
    monkeypatch.setattr(model_trial.Footprint, "usable_bytes", room)


def test_a_trial_is_repeated_only_for_twice_the_ops_and_an_interrupt_keeps_the_pass(monkeypatch, tmp_path, extents):
    folder = write_checkpoint(tmp_path / "in", num_hidden_layers=7)
    program = Model.load(quantize(str(folder), tmp_path / "a.gguf", recipe="bf16").output).program
    device = CudaDouble().backend().device
    for count in (2, 3, 1, 4):
        give_room(monkeypatch, device, program, count)
        verdicts.require_pass(device, program)
    (before,) = verdicts.all_verdicts()
    assert extents == [before["extent"]]
    give_room(monkeypatch, device, program, 7)
    monkeypatch.setattr(model_trial, "try_model", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        verdicts.require_pass(device, program)
    assert verdicts.all_verdicts() == [before]


def test_leading_dense_layers_do_not_make_up_a_mixtures_trial(monkeypatch, tmp_path):
    path = quantize(str(write_variant(tmp_path, "deepseekmoe")), tmp_path / "a.gguf", recipe="bf16").output
    device, program = CudaDouble().backend().device, Model.load(path).program
    assert without_experts(first := layers_of([program])[1]) == first
    give_room(monkeypatch, device, program, 2, less=1)
    part = model_trial.fitting_part(device, program)
    assert part.extent[0] == 0 and "route" in [op.kind for op in part.program.ops]


def test_one_models_untried_experts_do_not_keep_anothers_off_the_card(monkeypatch, tmp_path, tiny_mixture, extents):
    folder = write_checkpoint(tmp_path / "in", "granitemoe", num_local_experts=64)
    large = Model.load(quantize(str(folder), tmp_path / "a.gguf", recipe="bf16").output).program
    gpu, small = CudaDouble().backend(), Model.load(tiny_mixture).program
    give_room(monkeypatch, gpu.device, large, 1, less=1)
    card = gpu.automatic(None, [lambda: small, lambda: large])
    assert card.takes(small.ops) and not card.takes(large.ops)


@pytest.mark.oracle
def test_an_embedding_that_does_not_fit_stays_on_the_host_in_the_trial_too(choice, monkeypatch, tmp_path):
    folder = write_checkpoint(tmp_path / "in", "gemma4", vocab_size=1024, hidden_size_per_layer_input=256)
    program = Model.load(path := quantize(str(folder), tmp_path / "a.gguf", recipe="bf16").output).program
    whole = model_trial.Footprint(CudaDouble().backend().device, [program], model_trial.LIMITS)
    embedding, *_, head = layers_of([program])
    monkeypatch.setattr(model_trial.Footprint, "usable_bytes", whole.work_bytes + whole.bytes([*embedding, *head]) - 1)
    assert choice(CudaDouble(), path)[0] == "cuda"
    assert model_trial.fitting_part(CudaDouble().backend().device, program).on_host == set(embedding)


@pytest.mark.parametrize(
    ("options", "fault"), [({"cache_type": "q8_0"}, "heads of 64 in q8_0"), ({"activation_dtype": "fp8"}, "and fp8")]
)
def test_a_card_that_has_passed_is_passed_over_if_it_fails_the_self_check_with_the_commands_types(
    choice, monkeypatch, options, fault
):
    def check(device, activation_dtype, trial, simulated):
        return 0.9, not simulated and getattr(trial, "keywords", {}).get("cache_type") != "q8_0"

    monkeypatch.setattr(model_trial, "try_model", lambda *_: {})
    monkeypatch.setattr(selfcheck, "_check", check)
    assert choice(CudaDouble(SM_120A))[0] == "cuda"
    name, said = choice(CudaDouble(SM_120A), **options)
    assert name == "cpu" and "is not used" in said and fault in said


def test_a_driver_that_is_too_old_is_named_and_so_is_an_option_without_effect(mxtile, monkeypatch, tiny_gguf):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(CudaDouble(version=11080)))
    said = mxtile("run", tiny_gguf, "--dry-run", "--gpu-layers", 2).err
    assert "cuda back end is not used: the NVIDIA driver is for CUDA 11" in said and "2 has no effect" in said
    assert not mxtile("run", tiny_gguf, "--dry-run", "--gpu-layers", 0).err


def test_an_exit_without_unwinding_leaves_no_verdict(choice, monkeypatch):
    def ended_by_the_watcher(device, program):
        remove_temporaries()
        assert not verdicts.all_verdicts()
        return {}

    monkeypatch.setattr(model_trial, "try_model", ended_by_the_watcher)
    assert choice(CudaDouble())[0] == "cuda"


def test_a_model_too_large_for_the_card_is_tried_in_part(monkeypatch, tiny_mixture):
    program, device = Model.load(tiny_mixture).program, CudaDouble().backend().device
    whole = model_trial.Footprint(device, [program], model_trial.LIMITS)
    monkeypatch.setattr(model_trial.Footprint, "usable_bytes", whole.work_bytes + whole.bytes(program.ops) * 0.8)
    part = model_trial.fitting_part(device, program)
    assert part.extent[0] == 2 and part.program.ops[-1] is program.ops[-1]
    _, layer, *_, head = layers_of([program])
    least = whole.work_bytes + whole.bytes(head)
    monkeypatch.setattr(model_trial.Footprint, "usable_bytes", least + whole.bytes(layer) - 1)
    kinds = [op.kind for op in model_trial.fitting_part(device, program).program.ops]
    assert "attention" in kinds and "experts" not in kinds
    monkeypatch.setattr(model_trial.Footprint, "usable_bytes", least + 10)
    with pytest.raises(MxtileError, match="of memory to spare"):
        model_trial.fitting_part(device, program)


def test_a_type_of_activations_that_the_card_lacks_is_the_cpus(choice):
    name, said = choice(double := CudaDouble(), activation_dtype="fp8")
    assert name == "cpu" and "Emulated GPU is not used: it has no products with FP8" in said and not double.launched
    assert choice(double, cpu=True)[0] == "cpu" and not double.launched
    with pytest.raises(MxtileError, match="only GPUs round activations to int8"):
        choice(CudaDouble(cards=0), activation_dtype="int8")


@pytest.mark.oracle
def test_the_report_has_the_card_each_check_and_the_trials_but_no_path(choice, mxtile, monkeypatch, tiny_gguf):
    monkeypatch.setattr(selfcheck, "FORMATS_BY_ACTIVATIONS", {"bf16": ["mxfp6", "q4_0"], "int8": ["mxfp6"]})
    monkeypatch.setattr(selfcheck, "PADDED_HEAD_SIZES", [64])
    monkeypatch.setattr(selfcheck, "GENERAL_HEAD_SIZES", [])
    choice(CudaDouble())
    (card,), (trial,) = (report := mxtile("backends", "--report").json())["cards"], report["trials"]
    assert (card["name"], card["target"], card["driver"], card["failure"]) == ("Emulated GPU", "sm_90", 13000, None)
    assert len(card["checks"]) == 14 and all(check["passed"] and check["error"] > 0 for check in card["checks"])
    assert trial["failure"] is None and trial["kernels"] == card["kernels"]
    assert tiny_gguf.stem not in json.dumps(report) and "/" not in json.dumps(report["trials"])


@pytest.mark.parametrize("size", PADDED_HEAD_SIZES)
def test_no_rounding_can_change_the_choice_of_the_self_checks_indexer(size):
    *inputs, op = check_programs.sparse_attention(np.random.default_rng(0), size)[0][:3]
    query, key = (exact_values(one.table)[0, : sum(selfcheck.BATCHES)] * one.scale for one in inputs)
    scores = -np.sort(-block_scores(op, query, key)[3 * op.block_size - 1 :])
    assert (scores[:, 1] - scores[:, 2]).min() > 1e-3 * scores[:, 0].max()


@pytest.mark.oracle
def test_experts_whose_result_is_needed_do_not_keep_a_small_card_from_its_trial(monkeypatch, tmp_path):
    path = quantize(str(write_variant(tmp_path, "gemma4moe")), tmp_path / "a.gguf", recipe="bf16").output
    device, program = CudaDouble().backend().device, Model.load(path).program
    whole, (embedding, layer, *_, head) = (
        model_trial.Footprint(device, [program], model_trial.LIMITS),
        layers_of([program]),
    )
    room = whole.work_bytes + whole.bytes([*embedding, *head]) + whole.bytes(without_experts(layer))
    monkeypatch.setattr(model_trial.Footprint, "usable_bytes", room)
    part = model_trial.fitting_part(device, program)
    assert "experts" in [op.kind for op in part.on_host]
    assert max(model_trial.try_model(device, part).values()) < 0.05


@pytest.mark.oracle
def test_a_near_miss_is_judged_again_by_the_exact_cpu(monkeypatch, tiny_gguf):
    if best_cpu_target() is SCALAR:
        pytest.skip("this CPU has only the exact back end")
    device, program = CudaDouble().backend().device, Model.load(tiny_gguf).program
    part = model_trial.fitting_part(device, program)
    rounded = max(model_trial.try_model(device, part).values())
    monkeypatch.setattr(model_trial, "USUAL_ERROR", 0.9 * rounded)
    assert max(model_trial.try_model(device, part).values()) < 0.5 * rounded


def test_a_report_without_a_gpu_says_why(mxtile, monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(CudaDouble(capability=(7, 5))))
    report = mxtile("backends", "--report").json()
    assert not report["cards"] and "is sm_75" in report["unavailable"]["cuda"]


def test_a_claim_outlasts_new_comments_but_not_new_code(monkeypatch, tmp_path):
    monkeypatch.setattr(proof, "CLAIMS", {"sm_90": proof.Claim("a card", proof.kernels_hash(SM_90))})
    source = proof.KERNELS

    def proof_after(name, old, new):
        monkeypatch.setattr(proof, "KERNELS", folder := shutil.copytree(source, tmp_path / name))
        text = (folder / "attention" / "heads.h").read_text()
        assert old in text
        (folder / "attention" / "heads.h").write_text(text.replace(old, new))
        return proof.proof_of(SM_90)

    assert proof_after("comment", "#pragma once\n", "#pragma   once // new\n\n").startswith("passed on a card")
    assert not proof.has_passed(replace(SM_90, features=()))
    assert proof_after("code", "65504", "65000") == "only emulated since the kernels that passed on a card"


def test_the_docs_name_the_kernels_that_passed():
    text = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text()
    assert all(f"`{claim.kernels}`" in text for claim in proof.CLAIMS.values())

"""A model's name, through the real Hugging Face library."""

import json
import signal
import socket
import subprocess
from functools import partial

import pytest

from tests.faults.mock_hub import NAME, environment, serving
from tests.faults.processes import PATIENCE_SECONDS, Process, bound_by_permissions, contents, run, slow, small_disk
from tests.foreign_files import Type, requantize


@pytest.fixture
def hub(tiny_gguf):
    with serving(tiny_gguf.parent / "llama") as hub:
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    return environment(hub.server_port, tmp_path / "home")


@pytest.fixture
def offline(tmp_path):
    with socket.socket() as unheard:  # It does not listen, and keeps the port from anyone who would.
        unheard.bind(("127.0.0.1", 0))
        yield environment(unheard.getsockname()[1], tmp_path / "home")


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "out").mkdir()
    return folder


def failure(out, name=NAME, **options):
    status, printed, err = run("quantize", name, "--calibration", "none", "-o", out / "a.gguf", **options)
    assert (status, printed, contents(out)) == (1, "", {})
    *earlier, last = err.splitlines()
    assert all(line.startswith(("Downloading ", "Ignored error while writing ")) for line in earlier), err
    return last


def halves(tmp_path):
    return list(tmp_path.rglob("*.incomplete"))


def test_a_gated_model(hub, env, out):
    hub.is_gated = True
    assert failure(out, env=env).startswith(f"error: {NAME} is a gated model. Accept its terms")


@slow
def test_an_unknown_name(env, out):
    assert "nobody/nothing is neither a folder here nor a model on Hugging Face" in failure(
        out, "nobody/nothing", env=env
    )


@slow
def test_without_a_network_only_what_is_cached_serves(env, offline, out):
    assert "Check the name and the network" in failure(out, env=offline)
    for name, circumstances in (("a.gguf", env), ("b.gguf", offline)):
        assert run("quantize", NAME, "--calibration", "none", "-o", out / name, env=circumstances)[0] == 0
    assert (out / "a.gguf").read_bytes() == (out / "b.gguf").read_bytes()


@slow
def test_a_server_that_never_answers(hub, env, out):
    hub.is_silent = True
    assert "Check the name and the network" in failure(out, env=env | {"HF_HUB_ETAG_TIMEOUT": 1})


@slow
def test_a_server_that_is_out_of_order(hub, env, out):
    hub.refusal = 503
    assert "cannot be fetched from Hugging Face" in failure(out, env=env)


@slow
def test_a_network_that_goes_away_in_the_weights(hub, env, out, tmp_path):
    hub.stalls_in = "model.safetensors"
    with Process("quantize", NAME, "--calibration", "none", "-o", out / "a.gguf", env=env) as process:
        assert hub.stalled.wait(PATIENCE_SECONDS)
        hub.hangs_up = True
        hub.closing.set()
        status, _, err = process.outcome()
    assert (status, contents(out), halves(tmp_path)) == (1, {}, []), err
    assert "Check the name and the network" in err.splitlines()[-1]


@slow
def test_half_of_the_small_files_do_not_pass_for_a_model_offline(hub, env, offline, out):
    """Without this file the GGUF would lack its chat template."""
    hub.stalls_in, env["HF_HUB_DOWNLOAD_TIMEOUT"] = "tokenizer_config.json", 10 * PATIENCE_SECONDS
    with Process("quantize", NAME, "--calibration", "none", "-o", out / "a.gguf", env=env) as process:
        assert hub.stalled.wait(PATIENCE_SECONDS)
        process.end_with(signal.SIGKILL)
    assert "Check the name and the network" in failure(out, env=offline)


@pytest.mark.full
def test_two_runs_share_a_download(hub, env, out):
    with Process("quantize", NAME, "--calibration", "none", "-o", out / "a.gguf", env=env) as first:
        assert (
            run("quantize", NAME, "--calibration", "none", "-o", out / "b.gguf", env=env)[0] == first.outcome()[0] == 0
        )
    assert (out / "a.gguf").read_bytes() == (out / "b.gguf").read_bytes()


@pytest.mark.full
def test_a_read_only_cache_of_models_serves_what_it_has(env, out, tmp_path):
    def read_only(command):
        subprocess.run(["chmod", "-R", "a-w", home], check=True)
        try:
            return command(env=env, prefix=bound_by_permissions())
        finally:
            subprocess.run(["chmod", "-R", "u+w", home], check=True)

    (home := tmp_path / "home").mkdir()
    assert f"cannot download {NAME} into {home}/hub: Permission denied" in read_only(partial(failure, out))
    assert run("quantize", NAME, "--calibration", "none", "-o", out / "a.gguf", env=env)[0] == 0
    status, _, err = read_only(partial(run, "quantize", NAME, "-o", out / "b.gguf"))
    assert status == 0, err


@slow
def test_a_disk_without_room_for_the_weights(hub, out, tmp_path):
    with small_disk(tmp_path / "disk", "256k") as disk:
        problem = failure(out, env=environment(hub.server_port, disk.place), prefix=disk.prefix)
        assert not halves(disk.folder)
    assert f"cannot download {NAME} into {disk.place}/hub: No space left on device" in problem


@slow
@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_ctrl_c_in_a_download_that_has_stalled(hub, env, out, file):
    hub.stalls_in, env["HF_HUB_DOWNLOAD_TIMEOUT"] = file, 10 * PATIENCE_SECONDS
    with Process("quantize", NAME, "--calibration", "none", "-o", out / "a.gguf", env=env) as process:
        assert hub.stalled.wait(PATIENCE_SECONDS)
        status, _, err = process.end_with(signal.SIGINT)
    assert (status, err.splitlines()[-1], contents(out)) == (130, "interrupted", {})


@slow
def test_a_killed_download_is_cleared_and_a_running_one_is_not(hub, env, out, tmp_path):
    hub.stalls_in, env["HF_HUB_DOWNLOAD_TIMEOUT"] = "model.safetensors", 10 * PATIENCE_SECONDS
    command = "quantize", NAME, "--calibration", "none", "-o", out / "a.gguf"
    with Process(*command, env=env) as process:
        assert hub.stalled.wait(PATIENCE_SECONDS)
        assert (
            "is not a regular file" in run("quantize", NAME, "--calibration", "none", "-o", out, env=env)[2]
        )  # After the small files.
        process.end_with(signal.SIGKILL)
    assert halves(tmp_path)
    hub.stalls_in = None
    assert run(*command, env=env)[0] == 0
    assert not halves(tmp_path)


def test_a_split_gguf_runs_by_its_name_on_the_hub_and_then_offline(hub, env, offline, tiny_gguf, out):
    hub.folder, first = out, requantize(tiny_gguf, out / "q.gguf", Type.Q4_0, split_max_tensors=12)
    name, prompt = f"{NAME}/{first.name.replace('00001-of', '00002-of')}", ("-p", "the dog", "-n", 3, "--temp", 0)
    status, printed, err = run("run", name, *prompt, env=env)
    assert (status, printed) == run("run", first, *prompt)[:2] and err.count("Downloading q-") == len(contents(out)) > 1
    status, printed, _ = run("bench", name, "-p", 0, "-n", 1, "-r", 1, "--json", env=offline)
    assert (status, json.loads(printed)["results"][0]["model"]) == (0, name)


def test_a_gguf_that_the_hub_lacks_and_a_mistyped_local_path(hub, env, out):
    for command in (("run", "-p", "a"), ("bench",)):
        status, _, err = run(*command, f"./{NAME}/absent.gguf", env=env)
        assert status == 1 and "No such file" in err and "Hugging Face" not in err
    status, _, err = run("run", f"{NAME}/absent.gguf", "-p", "a", env=env)
    assert (status, err) == (
        1,
        f"error: {NAME}/absent.gguf is neither a file here nor on Hugging Face. Check the name\n",
    )
    (out / "someone").mkdir()
    hub.is_gated = True
    status, _, err = run("run", f"{NAME}/absent.gguf", "-p", "a", env=env, cwd=out)
    assert status == 1 and err.startswith(f"error: cannot read {NAME}/absent.gguf: No such file")

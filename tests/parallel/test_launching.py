"""`--processes` and `torchrun` as a user runs them, and what happens when a process ends early."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from tiny_models import save_peft_adapter, save_tiny_model

import snugfit
from snugfit.training.distributed import launch
from snugfit.training.distributed.process_group import ProcessGroup

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"item {n}", "response": "ab"[n % 2] * (1 + n)} for n in range(12)]
QUICK = {"steps": 40, "precision": "fp32", "samples": 0, "lr": 1e-3, "device": "cpu"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(ROWS))
    return tmp_path / "data.json"


@pytest.fixture
def start(tiny_model, data, tmp_path):
    """Starts the command, which writes to `tmp_path / "run"`."""
    started = []

    def run(*flags, launcher=()):
        words = [sys.executable, *launcher, "-m", "snugfit", "finetune", tiny_model, data]
        words += [f"--{key}={value}" for key, value in QUICK.items()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        started.append(psutil.Popen([*words, "-o", tmp_path / "run", *flags], env=env, **pipes))
        return started[-1]

    yield run
    for command in started:
        if command.poll() is None:
            command.kill()


def workers_once_saved(command, run):
    """Frozen, so that the run cannot end before the test has acted."""
    while not any(run.glob("checkpoints/step-*")):
        assert command.poll() is None, command.communicate()
        time.sleep(0.005)
    workers = sorted(command.children(), key=lambda worker: worker.environ()["RANK"])
    workers[1].suspend()
    return workers


def test_a_run_killed_under_two_processes_resumes_under_one(start, tiny_model, data, tmp_path):
    command = start("--processes=2", "--save-every=1")
    workers = workers_once_saved(command, tmp_path / "run")
    workers[1].kill()
    _, errors = command.communicate(timeout=120)
    assert command.returncode == 1 and not any(worker.is_running() for worker in workers)
    assert "Traceback" not in errors and errors.count("error:") == 1
    assert "Process 1 was killed by signal 9" in errors and "--resume" in errors
    resumed = snugfit.finetune(tiny_model, data, tmp_path / "run", resume=True, **QUICK)
    unbroken = snugfit.finetune(tiny_model, data, tmp_path / "unbroken", **QUICK)
    assert (resumed.processes, resumed.tokens) == (1, unbroken.tokens)
    assert resumed.train_loss == pytest.approx(unbroken.train_loss, 1e-4)


def test_ctrl_c_saves_and_torchrun_goes_on_with_one_voice(start, tmp_path):
    command = start("--processes=2", "--save-every=2")
    workers = workers_once_saved(command, tmp_path / "run")
    command.send_signal(signal.SIGINT)
    time.sleep(0.3)
    workers[1].resume()
    _, errors = command.communicate(timeout=120)
    assert command.returncode == 130 and errors.count("Stopped and saved after step") == 1

    output, errors = start("--resume", "--json", launcher=TORCHRUN).communicate(timeout=120)
    assert (json.loads(output)["processes"], json.loads(output)["steps"]) == (2, 40)
    assert errors.count("Resuming after step") == 1


def test_a_second_ctrl_c_ends_workers_that_are_stuck(monkeypatch):
    workers = []

    def stuck(*_):
        deaf = ["sh", "-c", "trap '' INT; echo; exec sleep 20"]
        workers.append(subprocess.Popen(deaf, stdout=subprocess.PIPE))
        workers[-1].stdout.readline()
        return workers[-1]

    def pressing(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the launcher still waits")

    monkeypatch.setattr(launch, "_start", stuck)
    monkeypatch.setattr(launch, "_in_order_of_ending", pressing)
    with pytest.raises(KeyboardInterrupt):
        launch.launch(ProcessGroup(size=2), print, None, "")
    assert [worker.wait(5) for worker in workers] == [-signal.SIGKILL] * 2


def test_workers_end_with_their_launcher(start, tmp_path):
    command = start("--processes=2", "--save-every=1", "--steps=100000")
    workers = workers_once_saved(command, tmp_path / "run")
    command.kill()
    workers[1].resume()
    command.communicate(timeout=60)  # they hold its pipes for as long as they live
    assert not json.loads((tmp_path / "run/snugfit_run.json").read_text())["results"]


def test_bad_rows_are_one_error_in_the_caller(tiny_model, tmp_path):
    rows = iter([*ROWS, {"prompt": "no answer"}])
    with pytest.raises(snugfit.SnugfitError, match="13"):
        snugfit.finetune(tiny_model, rows, tmp_path / "run", processes=2, **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_function_stays_alone_under_torchrun_unless_it_is_asked(tiny_model, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert snugfit.eval(tiny_model, ROWS).models[0].examples == len(ROWS)
    with pytest.raises(snugfit.SnugfitError, match="torchrun started 2"):
        snugfit.eval(tiny_model, ROWS, processes=3, device="cpu")


def test_a_dry_run_plans_for_each_process(tmp_path):
    model = save_tiny_model(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 400}
    (model / "config.json").write_text(json.dumps(config))
    common = {"dry_run": True, "method": "full", "processes": 4, "memory": "1MB", "device": "cpu"}
    plain, sharded = (
        snugfit.finetune(model, ROWS, shard=shard, **common).predicted_peak_bytes
        for shard in (False, True)
    )
    assert 0.25 < sharded / plain < 0.35


def test_what_cannot_be_sharded_is_refused(tiny_model, tmp_path):
    save_peft_adapter(tiny_model, tmp_path / "adapter", modules_to_save=["lm_head"])
    cases = {
        save_tiny_model(tmp_path / "gpt2", "gpt2"): "own decoder",
        tmp_path / "adapter": "lm_head",
    }
    for model, cause in cases.items():
        with pytest.raises(snugfit.SnugfitError, match=cause):
            snugfit.finetune(model, ROWS, dry_run=True, processes=2, shard=True, device="cpu")

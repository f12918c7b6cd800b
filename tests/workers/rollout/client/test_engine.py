"""vLLM and SGLang in whole runs, without Ray."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from conf.errors import ConfigError
from tests.support.comparison import assert_engine_agrees, assert_run_equals_oracle
from tests.support.engines import case, running
from tests.support.oracle import Oracle, part_of
from tests.support.processes import assert_all_ended, workers_of
from tests.support.runs import FSDP, MODEL, RANKS, ROLLOUT, as_arguments, read_lines
from tests.support.samples import RECORDS, record, video, write_adapter, write_records
from workers.actor import ActorWorker
from workers.allocator import set_cuda_defaults
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.rollout.client.process import EngineProcess, engine_environment
from workers.rollout.servers.options import with_user_options

ENGINES = ("vllm", "sglang")
BUCKET = f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"


@pytest.fixture
def calls(monkeypatch):
    """Each call to an engine's process, with the names of the tensors in it."""
    seen, send = [], EngineProcess.send

    def watched(process, method, *arguments):
        seen.append((method, list(arguments[0][0].shapes) if method == "load" else []))
        return send(process, method, *arguments)

    monkeypatch.setattr(EngineProcess, "send", watched)
    return seen


def stages(calls):
    methods = [method for method, _ in calls]
    return " ".join(method for number, method in enumerate(methods) if methods[number - 1] != method)


@pytest.mark.parametrize(
    ("engine", "level"),
    [case(engine, level, in_ci=(engine, level) == ("vllm", 1)) for engine in ENGINES for level in (0, 1, 2)],
)
def test_it_wakes_in_stages_and_is_sent_frozen_tensors_only_if_it_dropped_them(
    train, calls, monkeypatch, engine, level
):
    """With a frozen tower, and validation between the steps."""
    gather, under_way = ActorWorker.weights_for_engine, []

    def watched(actor, names):
        under_way.append(actor.rank.worker_process.workers["rollout"].process._unanswered)
        return gather(actor, names)

    monkeypatch.setattr(ActorWorker, "weights_for_engine", watched)
    changes = {f"{ROLLOUT}.sleep_level": level or None, f"{ROLLOUT}.free_cache_engine": bool(level), BUCKET: 0.25}
    changes |= {"rollout": engine, f"{MODEL}.freeze": "[vision]", "trainer.total_training_steps": 2}
    run = train({**changes, "data.val_ratio": 0.25, "data.train_batch_size": 3, "trainer.test_freq": 1})
    assert max(record.get("rollout_corr/k3_kl", 0) for record in run.metrics) < 1e-6
    sync = "begin_loading load finish_loading"
    generate = "begin_generating submit step"
    cycle = f"sleep wake_weights {sync} wake_cache {generate}" if level else f"{sync} {generate}"
    assert stages(calls).startswith(" ".join(["start", *[cycle, generate] * 2, cycle]))  # A step follows a validation.
    assert under_way.count(None) == 3 < under_way.count("load")  # Each later bucket is gathered during a load.
    sent = [name for _, names in calls for name in names]
    for name in run.weights():
        assert sent.count(name) == (1 if part_of(name) == "vision" and level < 2 else 3), name
    assert_all_ended([worker for worker in workers_of(run.folder) if worker["role"] == "rollout"])


@pytest.mark.parametrize(
    ("engine", "parts"),
    [
        case(engine, parts, in_ci=(engine, parts) == ("vllm", "language"))
        for engine in ENGINES
        for parts in ("all", "language", "decoder")
    ],
)
def test_an_adapter_survives_deep_sleep_small_buckets_and_resuming(train, checkpoint, tmp_path, calls, engine, parts):
    """After a deep sleep the engine needs the base weights again, and after resuming the trained adapter."""
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), parts)
    changes = {"rollout": engine, f"{MODEL}.lora_adapter_path": adapter, f"{ROLLOUT}.sleep_level": 2, BUCKET: 0.001}
    run = train({**changes, "trainer.save_freq": 1, "trainer.total_training_steps": 2})
    resumed = train({**changes, "trainer.save_freq": 1, "trainer.total_training_steps": 3}, into=run)
    run.gradients += resumed.gradients
    run.update_log_probs += resumed.update_log_probs
    assert len(run.metrics) == 3
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, adapter=adapter))


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_one_replica_spans_two_nodes(train, checkpoint, engine):
    layout = {"trainer.nnodes": 2, RANKS: 1, f"{ROLLOUT}.tensor_model_parallel_size": 2}
    layout |= {"ray_kwargs.ray_init.address": "127.0.0.1:1"}  # The forked ranks stand for a cluster of two nodes.
    run = train({"rollout": engine, **layout, "trainer.total_training_steps": 2})
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))


@pytest.mark.parametrize(("engine", "tensor"), [case("vllm", 2), case("vllm", 1), case("sglang", 2)])
def test_experts_are_spread_over_a_replica(train, checkpoint, engine, tensor):
    """Under a tensor size of 1, two groups share the experts. With three prompts, one is idle first."""
    folder = checkpoint("tiny_qwen3vl_moe")
    layout = {RANKS: 2, f"{ROLLOUT}.tensor_model_parallel_size": tensor, f"{ROLLOUT}.expert_parallel_size": 2}
    changes = {f"{MODEL}.path": folder, "data.train_batch_size": 3, "trainer.total_training_steps": 2}
    assert_run_equals_oracle(train({"rollout": engine, **layout, **changes}), Oracle(folder, RECORDS))


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_a_longer_context_than_the_models(train, refused, checkpoint, tmp_path, engine):
    folder = shutil.copytree(checkpoint(), tmp_path / "short")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 8
    (folder / "config.json").write_text(json.dumps(config))
    changes = {"rollout": engine, f"{MODEL}.path": folder}
    assert "the model's context has 8" in refused(changes)
    run = train({**changes, f"{MODEL}.override_config.max_position_embeddings": 512})
    assert_run_equals_oracle(run, Oracle(folder, RECORDS))


def test_a_context_that_the_rotations_depend_on_is_not_overridden(refused, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "dynamic")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    changes = {f"{MODEL}.path": folder, f"{MODEL}.override_config.max_position_embeddings": 512}
    assert "rotations depend on its context" in refused(changes)


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_switches_reach_the_engine(train, checkpoint, tmp_path, monkeypatch, engine):
    monkeypatch.setenv("LOOKONCE_TEST_WITNESS", str(tmp_path / "witness"))
    switches = {"enforce_eager": True, "enable_chunked_prefill": False, "enable_prefix_caching": False}
    changes = {f"{ROLLOUT}.{key}": value for key, value in {**switches, "max_num_batched_tokens": 16}.items()}
    assert_run_equals_oracle(train({"rollout": engine, **changes}), Oracle(checkpoint(), RECORDS))
    if engine == "sglang":
        switches = {"disable_cuda_graph": True, "chunked_prefill_size": -1, "disable_radix_cache": True}
    if (tmp_path / "witness").exists():
        settings = read_lines(tmp_path / "witness")[0]["settings"]
        assert {name: settings[name] for name in switches} == switches


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_an_engine_in_an_environment_without_lookonce(one_step, checkpoint, tmp_path, monkeypatch, engine):
    python = Path(__file__).parents[4] / ".venv/backends/bin/python"
    if not python.exists():
        pytest.skip("needs the environment of tests/cpu_backends.sh")
    monkeypatch.chdir(tmp_path)
    assert subprocess.run([python, "-c", "import workers"], capture_output=True).returncode
    with running({**one_step, "rollout": engine, f"{ROLLOUT}.python": python}, tmp_path) as rig:
        assert_engine_agrees(rig.generate(), Oracle(checkpoint(), RECORDS))
        assert psutil.Process(rig.engine.pid).cmdline()[0] == str(python)


@pytest.mark.parametrize("engine", [case("vllm")])
def test_smolvlm(train, checkpoint, engine):
    folder = checkpoint("tiny_smolvlm")
    run = train({"rollout": engine, f"{MODEL}.path": folder, "trainer.total_training_steps": 2})
    assert_run_equals_oracle(run, Oracle(folder, RECORDS))


@pytest.mark.parametrize("engine", [case("vllm")])
def test_a_clip_with_more_tokens_than_a_prefill_takes(train, checkpoint, tmp_path, engine):
    folder, rows = checkpoint("tiny_qwen25vl"), [{**record("<video>?"), "videos": [video(64, 2.0, (56, 56))]}]
    changes = {"rollout": engine, f"{MODEL}.path": folder, "data.max_pixels": 56 * 56, "data.train_batch_size": 1}
    changes |= {f"{ROLLOUT}.max_num_batched_tokens": 64, f"{ROLLOUT}.max_num_seqs": 8}
    run = train({**changes, "data.train_files": write_records(tmp_path / "rows.parquet", rows)})
    assert len(run.rollouts()[0]["prompt_ids"]) > 128 and run.metrics[0]["rollout_corr/k3_kl"] < 1e-6


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_bf16_passes_the_agreement_check(train, engine):
    (record,) = train({"rollout": engine, f"{FSDP}.mixed_precision.param_dtype": "bf16"}).metrics
    assert 0 < record["rollout_corr/k3_kl"] < 0.01


def test_the_users_engine_arguments_are_checked_and_merged():
    def options(**typed):
        defaults = {"kv_cache_dtype": "auto", "limits": {"image": 1, "video": 0}, "of_a_newer_version": 1}
        return with_user_options("vllm", {"seed": 3}, defaults, typed, known=["seed", "kv_cache_dtype", "limits"])

    expected = {"seed": 3, "kv_cache_dtype": "fp8", "limits": {"image": 1, "video": 2}}
    assert options(seed=3, kv_cache_dtype="fp8", limits={"video": 2}) == expected
    with pytest.raises(ConfigError, match=r"vllm\.kv_cache_dtyp is no argument .* Did you mean kv_cache_dtype\?"):
        options(kv_cache_dtyp="auto")
    with pytest.raises(ConfigError, match="seed must stay 3"):
        options(seed=4)


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_a_misspelt_engine_argument_is_refused(refused, engine):
    message = refused({"rollout": engine, f"{ROLLOUT}.engine_kwargs.{engine}.kv_cache_dtyp": "auto"})
    assert "Did you mean kv_cache_dtype?" in message


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_an_engine_that_dies_ends_the_run(train, monkeypatch, capsys, engine):
    call, children = EngineProcess.call, []

    def killing(process, method, *arguments):
        if method == "step":
            children.extend(psutil.Process(process.pid).children(recursive=True))
            os.kill(process.pid, signal.SIGKILL)
        return call(process, method, *arguments)

    monkeypatch.setattr(EngineProcess, "call", killing)
    train({"rollout": engine}, status=1)
    assert "ended in step, with status -9" in capsys.readouterr().err
    assert_all_ended([{"pid": child.pid} for child in children])


@pytest.mark.parametrize("engine", [case(engine) for engine in ENGINES])
def test_an_engine_ends_with_a_rank_that_is_killed(one_step, tmp_path, engine):
    settings = {"device": "cpu", **one_step, "rollout": engine, "trainer.executor": "inline"}
    settings |= {"trainer.default_local_dir": tmp_path, "trainer.total_training_steps": 10000}
    with subprocess.Popen([sys.executable, "-m", "trainer.main_ppo", *as_arguments(settings)]) as driver:
        while not (tmp_path / "metrics.jsonl").exists():
            assert driver.poll() is None
            time.sleep(0.2)
        (server,) = (psutil.Process(own["pid"]) for own in workers_of(tmp_path) if own["role"] == "rollout")
        family = [server, *server.children(recursive=True)]
        driver.kill()
    assert_all_ended([{"pid": process.pid} for process in family])


@pytest.mark.parametrize(("engine", "level"), [case(engine, level) for engine in ENGINES for level in (1, 2)])
def test_sleep_frees_the_accelerator(one_step, checkpoint, tmp_path, monkeypatch, engine, level):
    if "device" not in one_step:
        pytest.skip("needs --gpu or --npu")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    changes = {"rollout": engine, f"{ROLLOUT}.sleep_level": level, f"{ROLLOUT}.gpu_memory_utilization": 0.3}
    with running(one_step | changes, tmp_path) as rig:
        rig.generate()
        memory = torch.get_device_module(rig.engine.device.kind).mem_get_info
        free, total = memory()
        rig.engine.rank.acquire_device(rig.actor.backend)
        assert memory()[0] - free > 0.15 * total
        assert_engine_agrees(rig.generate(), Oracle(checkpoint(), RECORDS))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_missing_engine_is_refused_with_the_install_command(refused, monkeypatch, engine):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if not subprocess.run([sys.executable, "-c", f"import {engine}"], capture_output=True).returncode:
        pytest.skip("it is installed")
    assert f"pip install -e '.[{engine}]'" in refused({"rollout": engine})


@pytest.mark.parametrize(
    ("sleeps", "expected"), [(True, "expandable_segments:False"), (False, "expandable_segments:True")]
)
def test_an_engine_that_sleeps_gets_no_expandable_segments(monkeypatch, sleeps, expected):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"):
        monkeypatch.setenv(name, "max_split_size_mb:64,expandable_segments:True")
        assert (
            engine_environment(EXTERNAL_ENGINES["vllm"], "127.0.0.1", "file:///meeting", sleeps)[name]
            == f"max_split_size_mb:64,{expected}"
        )


def test_an_engine_inherits_none_of_the_trainers_tuning(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    set_cuda_defaults()
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"].startswith("expandable_segments:True")
    environment = engine_environment(EXTERNAL_ENGINES["vllm"], "127.0.0.1", "file:///meeting", sleeps=False)
    assert not environment.keys() & os.environ.keys()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
    set_cuda_defaults()
    assert ("pinned_max_round_threshold_mb" in os.environ["PYTORCH_CUDA_ALLOC_CONF"]) == (torch.__version__ >= "2.14")
    environment = engine_environment(EXTERNAL_ENGINES["vllm"], "127.0.0.1", "file:///meeting", sleeps=False)
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


def test_an_engine_finds_the_programs_of_its_own_environment(tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\necho "$PATH" >{tmp_path}/path')
    python.chmod(0o755)
    with pytest.raises(RuntimeError, match="ended in start"):
        EngineProcess(EXTERNAL_ENGINES["sglang"], str(python), {"PATH": "/usr/bin"}).call("start")
    assert (tmp_path / "path").read_text() == f"{tmp_path}:/usr/bin\n"

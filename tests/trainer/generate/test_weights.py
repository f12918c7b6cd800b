"""Each source of weights gives the responses that a trainer with those weights gives."""

import shutil
from pathlib import Path

import pytest

from conf.generate_settings import for_generation
from tests.support import samples
from tests.support.plans import meta_model
from tests.support.runs import MODEL, RANKS, ROLLOUT, as_arguments, read_lines
from trainer.cli.compose import compose_runs
from trainer.plan.layout_check import LayoutCheck
from trainer.plan.results import CheckStatus

RELEASE = Path(__file__).parents[2] / "releases" / "8f5b900"
SAMPLED = {f"{ROLLOUT}.val_kwargs.{name}": value for name, value in {"n": 4, "temperature": 1.0}.items()}


def responses(output):
    return [row["responses"] for row in output.rows]


@pytest.mark.parametrize("with_adapter", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_it_equals_validation_and_holds_no_trainer(generate, train, settings, backends, tmp_path, with_adapter):
    changes = {**settings, **SAMPLED, "data.val_files": settings["data.train_files"], "trainer.val_only": True}
    if with_adapter:
        changes[f"{MODEL}.lora_adapter_path"] = samples.write_adapter(tmp_path / "a", settings[f"{MODEL}.path"], "all")
    output = generate({**changes, "generate.split": "val"})
    assert not backends
    run = train(changes)
    validated = read_lines(run.folder / "val_results" / "0.jsonl")
    assert responses(output) == [line["outputs"] for line in validated]
    assert [row["scores"] for row in output.rows] == [line["values"]["reward"] for line in validated]
    core = {name: value for name, value in run.metrics[0].items() if name.startswith("val-core")}
    assert len(core) == 5
    assert core.items() <= output.metrics.items()
    assert all(f"acc/{name} " in output.printed for name in ("pass@1", "pass@2", "pass@4", "maj@4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "lora",
    [{}, pytest.param({f"{MODEL}.lora_rank": 2, f"{MODEL}.lora_alpha": 64}, marks=pytest.mark.exhaustive)],
    ids=["full", "lora"],
)
def test_a_run_its_checkpoint_and_its_export_answer_alike(generate, train, settings, lora, tmp_path):
    base = shutil.copytree(settings[f"{MODEL}.path"], tmp_path / "base")
    job = {**lora, f"{MODEL}.path": base, "actor_rollout_ref.actor.optim.lr": 0.03, "trainer.save_freq": 1}
    run = train(job).folder
    before, exported = generate(job), generate({**job, f"{MODEL}.path": run})
    assert str(run / "final") in exported.printed
    assert responses(exported) != responses(before)
    shutil.rmtree(run / "final")
    small_buckets = {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 0.1}
    assert responses(generate({**job, **small_buckets, f"{MODEL}.path": run})) == responses(exported)

    moved = base.rename(tmp_path / "moved")
    if lora:
        assert "is no longer" in generate({f"{MODEL}.path": run / "global_step_1"}, status=2).printed
    changes = {"trainer.resume_from_path": run / "global_step_1", f"{MODEL}.path": moved if lora else "/absent"}
    assert responses(generate(changes)) == responses(exported)
    (file,) = run.glob("global_step_1/actor/*.distcp")
    file.write_bytes(bytes(file.stat().st_size))
    assert "is not a whole LookOnce checkpoint" in generate(changes, status=2).printed


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_checkpoint_of_the_first_release(generate, name):
    saved = {"trainer.resume_from_path": RELEASE / name / "global_step_1", f"{MODEL}.path": RELEASE / "model"}
    assert len(generate(saved).rows) == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "changes",
    [
        {"trainer.executor": "ray", "trainer.n_gpus_per_node": 2, "reward.num_workers": 1},
        pytest.param({"rollout": "vllm"}, marks=pytest.mark.backend("vllm")),
        pytest.param({"rollout": "sglang"}, marks=pytest.mark.backend("sglang")),
    ],
    ids=["ray", "vllm", "sglang"],
)
def test_greedy_responses_of_a_checkpoint_on_other_engines(generate, train, changes):
    run = train({f"{MODEL}.lora_rank": 2, "actor_rollout_ref.actor.optim.lr": 0.03, "trainer.save_freq": 1})
    greedy = {f"{MODEL}.path": run.folder / "global_step_1", f"{ROLLOUT}.temperature": 0, f"{ROLLOUT}.n": 1}
    assert responses(generate(greedy | changes)) == responses(generate(greedy))


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_a_model_that_cannot_train_on_one_gpu_can_generate_there(engine):
    job = {"recipe": "geo3k_qwen3vl_30b", "device": "gpu", "trainer.nnodes": 1, RANKS: 1, "rollout": engine}
    job |= {f"{ROLLOUT}.tensor_model_parallel_size": 1, f"{ROLLOUT}.gpu_memory_utilization": 0.85}
    (config,) = compose_runs(as_arguments(job | {"trainer.device_memory_gb": 80, "data.output_path": "a.jsonl"}))
    layout = LayoutCheck(for_generation(config, ()), {"actor": meta_model("qwen3vl_30b", "[]")})
    assert {result.status for result in layout.run_checks()} == {CheckStatus.HOLDS}
    assert list(layout.memory().pools["actor"].phases) == ["rollout"]

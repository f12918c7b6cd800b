"""A family in the user's own file: the one in docs/models.md, for Mistral with a window shorter than the prompts."""

import json
import pickle
import shutil
import sys

import pytest
import torch

from tests.support.comparison import assert_run_equals_oracle, assert_same_gradients
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, Run, as_arguments, code_blocks, load_weights
from tests.support.samples import TEXT_RECORDS, write_adapter, write_records
from trainer import export
from trainer.cli.compose import compose_runs
from trainer.plan.preflight import Preflight
from workers import user_code
from workers.models.families import FAMILIES
from workers.models.loading.pretrained import PretrainedCheckpoint

FAMILY = f"{MODEL}.family"
(SOURCE,) = (block for block in code_blocks("models.md", "python") if "class Mistral" in block)


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def mistral(checkpoint, tmp_path):
    """Mistral's tensors are Llama's."""
    changes = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 5}
    return with_config(checkpoint("tiny_llama"), tmp_path / "mistral", **changes)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mistral.py").write_text(SOURCE)
    return tmp_path / "mistral.py"


@pytest.fixture
def job(mistral, file, tmp_path):
    rows = write_records(tmp_path / "rows.parquet", TEXT_RECORDS)
    return {f"{MODEL}.path": mistral, FAMILY: f"{file}:Mistral", "data.train_files": rows}


@pytest.mark.slow
def test_the_actor_the_reference_and_the_critic_equal_the_oracle(train, job, mistral):
    run = train({**job, f"{ACTOR}.use_kl_loss": True, "algorithm.adv_estimator": "gae"})
    assert_run_equals_oracle(run, Oracle(mistral, TEXT_RECORDS, Settings(kl_coef=0.001, estimator="gae")))


@pytest.mark.exhaustive
def test_resuming_on_two_ranks_notices_an_edit_of_the_file(train, job, file, tmp_path, caplog):
    """The ranks have never loaded the file when they get the family. `pytest --ray` makes them Ray's."""
    job |= {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
    unbroken = train(job)
    stopped = shutil.copytree(unbroken.folder, tmp_path / "stopped", ignore=shutil.ignore_patterns("final", "*step_2"))
    file.write_text(f"{SOURCE}# Edited.\n")
    resumed = train({**job, RANKS: 2}, into=Run(stopped))
    assert f"{FAMILY} (the contents of {file})" in caplog.text
    assert [line["response_ids"] for line in resumed.rollouts(2)] == [
        line["response_ids"] for line in unbroken.rollouts(2)
    ]
    if not resumed.has_ray_option:
        assert_same_gradients(*resumed.gradients, unbroken.gradients[1])


@pytest.mark.exhaustive
def test_an_adapter_is_exported_with_the_file_or_after_it_has_moved(train, job, mistral, file, tmp_path, capsys):
    adapter = write_adapter(tmp_path / "adapter", mistral, "language")
    run = train({**job, f"{MODEL}.lora_adapter_path": adapter, "trainer.save_freq": 1})
    assert_run_equals_oracle(run, Oracle(mistral, TEXT_RECORDS, adapter=adapter))
    assert export.main([str(run.folder), str(tmp_path / "first")]) == 0
    moved = file.rename(tmp_path / "moved.py")
    assert export.main([str(run.folder), str(tmp_path / "second")]) == 2
    assert f"There is no file {file}. Point --family at" in capsys.readouterr().err
    assert export.main([str(run.folder), str(tmp_path / "second"), "--family", f"{moved}:Mistral"]) == 0
    for name in ("first", "second"):
        torch.testing.assert_close(load_weights(tmp_path / name), run.weights())


def test_a_process_that_has_not_loaded_the_file_unpickles_the_family(mistral, file):
    family = PretrainedCheckpoint(str(mistral), family=f"{file}:Mistral").family
    pickled = pickle.dumps(family)
    del sys.modules[type(family).__module__]
    user_code._import.cache_clear()
    again = pickle.loads(pickled)
    assert (again.label, again.decoder) == ("Mistral", family.decoder)
    assert again.decoder.windows == {0: 5, 1: 5}


def test_an_unknown_model_is_refused_with_every_family_and_this_route(refused, job):
    message = refused({**job, FAMILY: None})
    assert "is a mistral model, which is not supported" in message and f"{FAMILY}=file.py:Class" in message
    assert all(name in message and kind.label in message for name, kind in FAMILIES.items())


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        (None, ":Mistral", "There is no file"),
        (SOURCE, "", "does not name a class. Write file.py:Class"),
        (SOURCE, ":Mistrall", "has no class Mistrall. Did you mean Mistral?"),
        ("1 / 0", ":Mistral", "line 1: ZeroDivisionError"),
        ("class Mistral: pass", ":Mistral", "is not a subclass of Family"),
        (SOURCE.replace("model_type", "kind"), ":Mistral", "must define the strings model_type."),
        (SOURCE.replace("TextFamily", "Family"), ":Mistral", "tower_path, and the abstract members align, aligners,"),
        (SOURCE.replace('"mistral"', '"mixtral"'), ":Mistral", "Mistral (mixtral)"),
        (f"{SOURCE}    decoder = property(lambda self: self.config.depth)", ":Mistral", "cannot describe"),
        (f"{SOURCE}    decoder_path = 'transformer'", ":Mistral", "does not find the parts"),
    ],
    ids=["no_file", "no_name", "misspelt", "broken", "no_family", "no_type", "abstract", "type", "sizes", "parts"],
)
def test_a_bad_class_is_refused(refused, job, tmp_path, source, name, expected):
    if source:
        (tmp_path / "bad.py").write_text(source)
    assert expected in refused({**job, FAMILY: f"{tmp_path}/bad.py{name}"})


def test_a_family_that_no_model_uses_and_scaled_logits_are_refused(refused, job, checkpoint, file, tmp_path):
    assert "is for mistral models, and" in refused({**job, f"{MODEL}.path": checkpoint("tiny_llama")})
    granite = with_config(checkpoint("tiny_llama"), tmp_path / "granite", model_type="granite", logits_scaling=8.0)
    (tmp_path / "granite.py").write_text(SOURCE.replace('"mistral"', '"granite"'))
    assert "logits_scaling=8.0" in refused({**job, f"{MODEL}.path": granite, FAMILY: f"{tmp_path}/granite.py:Mistral"})


def test_a_head_with_a_bias_is_refused(refused, job, checkpoint, tmp_path):
    phi = with_config(checkpoint("tiny_llama"), tmp_path / "phi", model_type="phi", rms_norm_eps=1e-5)
    (tmp_path / "phi.py").write_text(SOURCE.replace('"mistral"', '"phi"'))
    assert "has a bias" in refused({**job, f"{MODEL}.path": phi, FAMILY: f"{tmp_path}/phi.py:Mistral"})


@pytest.mark.parametrize(("kind", "is_refused"), [("qwen2_moe", False), ("glm4_moe", True)])
def test_routing_replay_is_refused_for_a_router_with_sigmoids(job, one_step, checkpoint, tmp_path, kind, is_refused):
    changes = {"model_type": kind, "num_experts": 4, "shared_expert_intermediate_size": 8}
    (tmp_path / "moe.py").write_text(SOURCE.replace('"mistral"', f'"{kind}"'))
    job |= {f"{MODEL}.path": with_config(checkpoint("tiny_qwen3_moe"), tmp_path / "moe", **changes)}
    job |= {FAMILY: f"{tmp_path}/moe.py:Mistral", f"{ACTOR}.router_replay.mode": "R2"}
    (config,) = compose_runs(as_arguments(one_step | job))
    problems = Preflight(config, strict=False).checks.problems
    assert ["weighs experts by a softmax" in problem for problem in problems] == [True] * is_refused

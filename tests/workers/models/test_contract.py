"""What every family must do as plain Transformers does.

A run's comparison with the oracle covers the prompt's tokens, the native engine's and the update's log-probs, the
gradients, and the export, which plain Transformers loads.
"""

import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors import safe_open

from tests.support.comparison import BOUND, assert_run_equals_oracle, assert_same_gradients, assert_same_trained_weights
from tests.support.formulas import Settings
from tests.support.gpu_stand_ins import compiled_on_cpu, flash_on_cpu, graphs_on_cpu
from tests.support.oracle import Oracle, plain_inputs
from tests.support.reading import lengths_of, prompts_of
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, SEQUENCE, Run
from tests.support.samples import ALL_FAMILIES, record, records_for, write_adapter, write_records
from tests.support.templates import CUSTOM, published
from trainer.step import log_prob_check
from workers import fast_paths
from workers.device import Device
from workers.models.attention import packed
from workers.models.delta_net.packed import PackedRecurrence
from workers.models.families import FAMILIES
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.rollout.native.scheduler import Scheduler

MICRO = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
each_family = pytest.mark.parametrize("family", ALL_FAMILIES)


@pytest.fixture
def job(family, checkpoint, tmp_path):
    rows = write_records(tmp_path / "rows.parquet", records_for(family))
    return {f"{MODEL}.path": checkpoint(family), "data.train_files": rows}


def stored_shapes(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


@pytest.mark.slow
def test_each_model_type_has_a_tiny_model(checkpoint):
    assert {PretrainedCheckpoint(str(checkpoint(name))).family.name for name in ALL_FAMILIES} == FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "template"),
    [
        *((family, None) for family in ALL_FAMILIES),
        *(("tiny_qwen35", name) for name in ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6")),
        *((f"tiny_{name}", name) for name in ("qwen3", "gemma3")),
        ("tiny_qwen25", "qwen2_5"),
        ("tiny_llama", "llama3_1"),
    ],
)
def test_prompts_are_the_processors_and_control_tokens_stay_text(check, checkpoint, family, template, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(checkpoint(family))
    changes = {f"{MODEL}.path": checkpoint(family)}
    if template:
        processor.chat_template, changes[CUSTOM] = published(template), tmp_path / "template.jinja"
        changes[CUSTOM].write_text(processor.chat_template)
    tokenizer = getattr(processor, "tokenizer", processor)
    # `<image>` and `<video>` are the rows' own placeholders.
    control = "".join(token.strip() for token in tokenizer.get_added_vocab() if token not in ("<image>", "<video>"))
    rows = [*records_for(family), record("Say"), record(f"Say{control}")]
    job = check(write_records(tmp_path / "rows.parquet", rows), changes | {"data.max_prompt_length": 2048})
    prompts = prompts_of(job)
    assert lengths_of(job) == list(map(len, prompts))
    for prompt, row in zip(prompts[:-1], rows, strict=False):
        assert prompt.token_ids.tolist() == plain_inputs(processor, row)["input_ids"][0].tolist()
    assert len(prompts[-1]) == len(prompts[-2]) + len(control)  # These tokenizers have one token a byte.


@pytest.mark.slow
@each_family
def test_training_exporting_and_resuming_on_two_ranks(train, checkpoint, job, family, tmp_path):
    """Step 1 runs on one rank. Step 2 runs there too, and again from the checkpoint on two ranks with Ulysses."""
    job |= {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
    unbroken = train(job)
    assert len({len(line["response_ids"]) for line in unbroken.rollouts()}) > 2
    assert_run_equals_oracle(unbroken, Oracle(checkpoint(family), records_for(family)))
    assert stored_shapes(unbroken.folder / "final") == stored_shapes(checkpoint(family))

    stopped = shutil.copytree(unbroken.folder, tmp_path / "stopped", ignore=shutil.ignore_patterns("final", "*step_2"))
    resumed = train({**job, RANKS: 2, SEQUENCE: 2}, into=Run(stopped))
    assert [line["response_ids"] for line in resumed.rollouts(2)] == [
        line["response_ids"] for line in unbroken.rollouts(2)
    ]
    assert_same_gradients(*resumed.gradients, unbroken.gradients[1])
    assert_same_trained_weights(resumed.weights(), unbroken.weights(), unbroken.gradients)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("tiny_qwen35", "tiny_gemma3") else pytest.mark.exhaustive)
        for name in ALL_FAMILIES
    ],
)
def test_a_gpus_paths_with_sequences_that_join_and_are_preempted(train, checkpoint, job, family, monkeypatch):
    """Flash attention, paged attention and CUDA graphs have stand-ins here. A graph's check runs a pass twice."""
    schedule, lengths = Scheduler.schedule, set()

    def preempting(scheduler, passes):
        if len(scheduler.running) > 1:
            lengths.update(len(sequence.tokens) for sequence in scheduler.running[-1].sequences)
            scheduler.preempt_newest()
        return schedule(scheduler, passes)

    monkeypatch.setattr(Scheduler, "schedule", preempting)
    monkeypatch.setattr(Device, "has_flash", True)
    monkeypatch.setattr("workers.rollout.native.decoder.MAX_PASSES", 2)
    with flash_on_cpu(), graphs_on_cpu() as recorder:
        run = train({**job, "device": "cpu", f"{ROLLOUT}.max_num_seqs": 7, "data.max_response_length": 12})
    assert len(lengths) > 1 and recorder.replays and not fast_paths.failures()
    assert_run_equals_oracle(run, Oracle(checkpoint(family), records_for(family)))


def continue_from_the_response_before(monkeypatch):
    of = PackedRecurrence.of

    def plainly_packed(groups, *others):
        is_prefill = not any(responses for _, responses in groups)
        return of(groups if is_prefill else [(prompt + sum(responses), []) for prompt, responses in groups], *others)

    monkeypatch.setattr(PackedRecurrence, "of", plainly_packed)


def ignore_the_window(monkeypatch):
    attend = packed.PackedLayout.attend
    monkeypatch.setattr(packed.PackedLayout, "attend", lambda layout, *own: attend(replace(layout, windows={}), *own))


def keep_images_causal(monkeypatch):
    monkeypatch.setattr("workers.models.layouts.image_spans", lambda prompt: [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "plant"),
    [
        ("tiny_qwen35", continue_from_the_response_before),
        ("tiny_gemma3", ignore_the_window),
        ("tiny_gemma3", keep_images_causal),
    ],
)
def test_the_tiny_models_show_a_planted_leak(train, checkpoint, job, family, plant, monkeypatch):
    plant(monkeypatch)
    monkeypatch.setitem(log_prob_check.TOLERANCES, torch.float32, math.inf)  # Or the run would stop by itself.
    run, oracle = train(job), Oracle(checkpoint(family), records_for(family))
    expected = (oracle.score(line)[0] for line in run.rollouts())
    errors = [(actual - plain).abs().max() for actual, plain in zip(run.update_log_probs, expected, strict=True)]
    assert max(errors) > 1000 * BOUND


@pytest.mark.exhaustive
@each_family
@pytest.mark.parametrize(
    "changes",
    [{RANKS: 2, MICRO: 1}, {f"{MODEL}.freeze": "[vision]", MICRO: 2}, {"algorithm.adv_estimator": "gae"}],
    ids=["one_rank_without_images", "cached_features", "critic"],
)
def test_other_jobs(train, checkpoint, job, family, changes):
    run = train({**job, **changes, f"{ACTOR}.use_kl_loss": True})
    settings = Settings(kl_coef=0.001, freeze=("vision",) * (f"{MODEL}.freeze" in changes))
    settings.estimator = changes.get("algorithm.adv_estimator", settings.estimator)
    assert_run_equals_oracle(run, Oracle(checkpoint(family), records_for(family), settings))


@pytest.mark.exhaustive
@each_family
def test_the_modules_that_a_gpu_compiles(train, checkpoint, job, family, monkeypatch):
    """A family that inherits a fusion whose formula it does not have fails here."""
    monkeypatch.setattr(Device, "has_flash", True)
    with flash_on_cpu(), compiled_on_cpu():
        run = train({**job, "device": "cpu"})
    assert not fast_paths.failures()
    assert_run_equals_oracle(run, Oracle(checkpoint(family), records_for(family)))


@pytest.mark.exhaustive
@each_family
def test_an_adapter(train, checkpoint, job, family, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(family), "all")
    run = train({**job, f"{MODEL}.lora_adapter_path": adapter})
    assert_run_equals_oracle(run, Oracle(checkpoint(family), records_for(family), adapter=adapter))

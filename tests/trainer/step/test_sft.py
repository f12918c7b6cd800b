"""`algorithm=sft` against plain Transformers with masked labels, and in the run's loop."""

import json

import pytest
import torch

from tests.support import environments, scores
from tests.support.episodes import TURNS, with_environment
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, SEQUENCE, as_arguments, read_lines, stopped_after
from tests.support.samples import RECORDS, noise, record, write_adapter, write_records
from tests.support.sft import ONE_TURN, SEVERAL_TURNS, TEXT_TURNS, SFTOracle, assert_step_equals, chat, sft_job
from tests.support.templates import CUSTOM, published
from trainer.plan.__main__ import main as plan
from workers.models.tiny import Shape, write_random_checkpoint

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def sft(train, checkpoint, tmp_path):
    def run(rows, changes=None, family="tiny_qwen3vl", **options):
        return train(sft_job(tmp_path, rows) | {f"{MODEL}.path": checkpoint(family)} | (changes or {}), **options)

    return run


def test_one_turn_with_a_shared_prompt(sft, checkpoint, tmp_path):
    validation = write_records(tmp_path / "val.parquet", SEVERAL_TURNS[:3])
    run = sft(ONE_TURN, {"data.val_files": validation, "data.val_batch_size": 2, f"{ROLLOUT}.temperature": 0.5})
    assert_step_equals(run, SFTOracle(checkpoint(), []).train(ONE_TURN))
    assert run.metrics[0]["val/loss"] == pytest.approx(
        SFTOracle(checkpoint(), []).train(SEVERAL_TURNS[:3]).loss, abs=1e-4
    )
    lines = {line["row"]: line for line in run.rollouts()}
    assert lines[0]["group"] == lines[2]["group"] and len({line["group"] for line in lines.values()}) == 3
    unshared = sum(len(line["prompt_ids"]) + len(line["response_ids"]) - 1 for line in lines.values())
    assert run.metrics[1]["perf/computed_tokens"] == unshared - len(lines[0]["prompt_ids"])
    assert {worker["role"] for worker in read_manifest(run)["workers"]} == {"actor"}
    assert all(title in (run.folder / "report.html").read_text() for title in ("Training loss", "Validation loss"))


@slow
def test_shuffling_keeps_each_block_of_rows_in_one_batch(sft):
    settings = {"data.train_batch_size": 2, "data.shuffle": True, "trainer.total_training_steps": 3}
    settings["algorithm.sft.shuffle_block_size"] = 2
    run = sft([chat("Guess.", str(number)) for number in range(16)], settings)
    batches = [sorted(line["row"] for line in run.rollouts(step)) for step in range(1, 4)]
    assert all(first % 2 == 0 and second == first + 1 for first, second in batches)
    assert batches != [[0, 1], [2, 3], [4, 5]]


def read_manifest(run):
    return json.loads((run.folder / "manifest.json").read_text())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("tiny_qwen3vl", {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 3}),
        pytest.param("tiny_qwen3vl", {RANKS: 2}, marks=slow),
        pytest.param("tiny_qwen3vl", {RANKS: 2, SEQUENCE: 2}, marks=exhaustive),
        *(
            pytest.param(f"tiny_{name}", {}, marks=exhaustive)
            for name in ("qwen25vl", "qwen3vl_moe", "qwen35", "gemma3", "internvl3", "qwen3", "llama")
        ),
    ],
    ids=str,
)
def test_several_turns(sft, checkpoint, tmp_path, family, changes):
    rows = TEXT_TURNS if family in ("tiny_qwen3", "tiny_llama") else SEVERAL_TURNS
    oracle = SFTOracle(checkpoint(family), [])
    # These tiny models' templates write one header in a history and another in a prompt, and the oracle has only one.
    if family in ("tiny_gemma3", "tiny_llama", "tiny_internvl3"):
        name = {"tiny_gemma3": "gemma3", "tiny_llama": "llama3"}.get(family)
        oracle.processor.chat_template = published(name) if name else oracle.processor.chat_template + "{{ '' }}"
        (tmp_path / "template.jinja").write_text(oracle.processor.chat_template)
        changes = {CUSTOM: tmp_path / "template.jinja"}
    assert_step_equals(sft(rows, changes, family), oracle.train(rows))


@exhaustive
def test_one_turn_on_two_ranks(sft, checkpoint):
    assert_step_equals(sft(ONE_TURN, {RANKS: 2}), SFTOracle(checkpoint(), []).train(ONE_TURN))


@needs_megatron
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        pytest.param(SEVERAL_TURNS, layout(2, tp=2), marks=slow, id="turns-tp"),
        pytest.param(SEVERAL_TURNS, layout(1), marks=exhaustive, id="turns-1"),
        pytest.param(SEVERAL_TURNS, layout(2, pp=2), marks=exhaustive, id="turns-pp"),
        pytest.param(ONE_TURN, layout(1), marks=exhaustive, id="one-1"),
        pytest.param(ONE_TURN, layout(2), marks=exhaustive, id="one-dp"),
    ],
)
def test_megatron(sft, checkpoint, rows, sizes):
    run = with_gradients(sft(rows, {**sizes, "trainer.save_freq": 1}))
    assert_step_equals(run, SFTOracle(checkpoint(), []).train(rows))


@exhaustive
def test_lora(sft, checkpoint, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), "all")
    run = sft(SEVERAL_TURNS, {f"{MODEL}.lora_adapter_path": adapter})
    assert_step_equals(run, SFTOracle(checkpoint(), [], adapter=adapter).train(SEVERAL_TURNS))


@pytest.mark.parametrize("uses_dft", [False, pytest.param(True, marks=slow)])
def test_a_messages_weight_and_dft(sft, checkpoint, uses_dft):
    row = chat("Guess.", "4", "No.", "55", "No.", "Six.")
    for message, weight in zip(row["messages"], (None, 2.5, None, 0.0, None, None), strict=True):
        message["loss_scale"] = weight
    run, oracle = sft([row], {"algorithm.sft.use_dft_loss": uses_dft}), SFTOracle(checkpoint(), [])
    inputs = oracle.labelled(row)
    labels, weights = inputs.pop("labels")[0, 1:], torch.tensor([2.5] * 2 + [0] * 3 + [1] * 5)

    def loss_of(_):
        losses = torch.nn.functional.cross_entropy(oracle.model(**inputs).logits[0, :-1], labels, reduction="none")
        losses = losses[labels != -100]
        return (weights * losses * ((-losses).exp().detach() if uses_dft else 1)).sum() / 7, losses

    assert_step_equals(run, oracle.actor.update([None], loss_of))


def test_a_resumed_run_equals_an_unbroken_one_and_rl_does_not_resume_it(sft, train, tmp_path, capsys):
    changes = {"data.train_batch_size": 2, "trainer.total_training_steps": 3, "trainer.save_freq": 1}
    changes[f"{ACTOR}.optim.lr_scheduler_type"] = "cosine"
    unbroken = sft(SEVERAL_TURNS, changes)
    resumed = sft(SEVERAL_TURNS, changes, into=stopped_after(1, unbroken, tmp_path / "resumed"))
    assert len(resumed.gradients) == 2
    assert [record["train/loss"] for record in resumed.metrics] == [record["train/loss"] for record in unbroken.metrics]
    weights = unbroken.weights()
    assert all(torch.equal(weight, weights[name]) for name, weight in resumed.weights().items())
    train({"trainer.total_training_steps": 4}, status=2, into=resumed)
    assert "it was saved by SFT" in capsys.readouterr().err


@slow
def test_with_a_reward_validation_also_runs_episodes_on_rows_that_may_lack_a_reply(sft, tmp_path):
    validation = [
        write_records(tmp_path / f"{name}.parquet", rows) for name, rows in (("a", RECORDS[:2]), ("b", TEXT_TURNS))
    ]
    changes = {"data.val_files": f"[{validation[0]},{validation[1]}]", "trainer.validation_data_dir": tmp_path / "val"}
    changes |= {"reward.custom_reward_function.path": scores.__file__, **with_environment("Scripted")}
    run = sft(ONE_TURN, changes)
    assert all({"val/loss", "val-core/b/acc/mean@1"} <= record.keys() for record in run.metrics)
    lines = read_lines(tmp_path / "val" / "1.jsonl")
    assert [line["gts"] for line in lines] == ["7", "7", "Then 5.", "7", "No."]
    assert lines[2]["input"] == "user\nGuess.\nassistant\n"


CALL = {"type": "function", "function": {"name": "add", "arguments": {"first": 3, "second": 4}}}
WITH_A_TOOL = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "7"}]
WITH_A_PICTURE = [{"role": "assistant", "content": "More."}, {"role": "user", "content": "<image>See 11."}]


@pytest.mark.parametrize(
    ("middle", "pictures", "keys"),
    [
        pytest.param(WITH_A_PICTURE, [noise(130, 64)], with_environment("Endless", max_assistant_turns=2), marks=slow),
        pytest.param(
            WITH_A_TOOL,
            [],
            {f"{TURNS}.tools": f"{environments.__file__}:add", f"{MODEL}.custom_chat_template": "with_tools"},
            marks=exhaustive,
        ),
    ],
    ids=["environment", "tool"],
)
def test_rl_from_the_result_samples_the_very_tokens_that_sft_taught(sft, train, tmp_path, middle, pictures, keys):
    """A model learns one conversation by heart, and then plays it out against the real environment or tool."""
    write_random_checkpoint(tmp_path / "model", "tiny_qwen3vl", Shape(layers=2, initial_scale=0.02))
    row = chat("<image>Sum?", "It is 7.", images=[noise(64, 64), *pictures])
    row["messages"][1:1] = [{"content": None, "tool_calls": None} | message for message in middle]
    keys |= {f"{TURNS}.max_tokens_per_turn": 100, "data.max_response_length": 300, "data.max_prompt_length": 900}
    steps = {"trainer.total_training_steps": 25 if pictures else 120, f"{ACTOR}.optim.lr": 3e-3}
    taught = sft([row], {f"{MODEL}.path": tmp_path / "model", **steps, **keys})
    file = write_records(tmp_path / "rl.parquet", [record("<image>Sum?", row["images"][:1])])
    job = {f"{MODEL}.path": taught.folder / "final", "data.train_files": file, "data.train_batch_size": 1}
    sampled = train({**job, f"{ROLLOUT}.n": 1, f"{ROLLOUT}.top_k": 1, **keys}).rollouts()[0]
    assert 0 in sampled["response_mask"]
    assert all(sampled[name] == taught.rollouts()[0][name] for name in ("prompt_ids", "response_ids", "response_mask"))


def test_the_plan_has_no_engine_and_shows_what_has_loss(checkpoint, tmp_path, capsys):
    settings = sft_job(tmp_path, TEXT_TURNS) | {f"{MODEL}.path": checkpoint(), "device": "gpu", "rollout": "vllm"}
    settings |= {f"{ACTOR}.use_kl_loss": True, f"{ROLLOUT}.tensor_model_parallel_size": 3}
    assert plan(as_arguments(settings)) == 0
    text = capsys.readouterr().out
    assert "\n  generation" not in text and "reference pass" not in text and "\n  actor's update" in text
    assert (
        f"no effect in SFT: {ACTOR}.use_kl_loss." in text and "tensor_model_parallel_size: this SFT job starts" in text
    )
    assert "loss    '4<|im_end|>'\n  no loss '\\n<|im_start|>user\\nNo." in text

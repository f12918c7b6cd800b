"""A chat model that the job serves for its rewards, with the real servers of vLLM and SGLang."""

import psutil
import pytest
import torch
import transformers

from tests.support import served_reward
from tests.support.engines import case
from tests.support.processes import assert_all_ended, staying_on_loopback, workers_of
from tests.support.reward_models import RM, enabled, write_llama
from tests.support.runs import RANKS, ROLLOUT, Run, as_arguments, command, read_lines

SERVER = f"{RM}.rollout"
TP = f"{SERVER}.tensor_model_parallel_size"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Is this text in English? Say yes or no.\n{response}"
# The values differ from every default, and stand beside the names that each engine gives them.
SETTINGS = {
    "max_model_len": (200, "max_model_len", "context_length"),
    "max_num_seqs": (7, "max_num_seqs", "max_running_requests"),
    "max_num_batched_tokens": (512, "max_num_batched_tokens", "max_prefill_tokens"),
    "gpu_memory_utilization": (0.03, "gpu_memory_utilization", "mem_fraction_static"),
    "seed": (5, "seed", "random_seed"),
}
SWITCHES = {"enable_prefix_caching": False, "enable_chunked_prefill": False, "enforce_eager": False}
SWITCHES |= {"engine_kwargs.vllm.max_logprobs": 3, "engine_kwargs.sglang.schedule_policy": "lof"}
SWITCHES_SEEN = {
    "vllm": {
        "enable_prefix_caching": False,
        "enable_chunked_prefill": False,
        "enforce_eager": False,
        "max_logprobs": 3,
    },
    "sglang": {
        "disable_radix_cache": True,
        "chunked_prefill_size": -1,
        "disable_cuda_graph": False,
        "schedule_policy": "lof",
    },
}
PLACEMENTS = {
    "two_replicas": {RANKS: 2},
    "own_pool": {RANKS: 1, f"{RM}.enable_resource_pool": True, f"{RM}.n_gpus_per_node": 2, TP: 2},
}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("chat"), "LlamaForCausalLM")


@pytest.mark.slow
@pytest.mark.backend("vllm")
def test_smollm2_judges_a_step(train, tmp_path, monkeypatch):
    """Each verdict is the one that plain Transformers writes. A reply without one leaves its response out."""
    monkeypatch.setenv("LOOKONCE_TEST_WITNESS", str(tmp_path / "witness.jsonl"))
    changes = {"reward.functions": "[judge]", f"{ROLLOUT}.n": 2, "data.train_batch_size": 2}
    changes |= {"reward.kwargs.judge.template": QUESTION, "reward.kwargs.judge.max_tokens": 4}
    run = train(enabled(SMOLLM) | changes | {f"{SERVER}.max_model_len": 256, f"{SERVER}.max_num_seqs": 4})

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    judged = [line for line in run.rollouts() if line["score"] is not None]
    assert len(judged) >= 3
    for line in judged:
        chat = [{"role": "user", "content": QUESTION.format(response=line["output"])}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert line["reasoning"]["judge"] == tokenizer.decode(written, skip_special_tokens=True)
        assert line["score"] == float("yes" in line["reasoning"]["judge"].lower())
    # It slept once it had started, woke to judge, and slept again for the update.
    notes = read_lines(tmp_path / "witness.jsonl")
    assert [note["sleeps"] for note in notes if "sleeps" in note] == [True, False, True]
    assert_all_ended([worker for worker in workers_of(run.folder) if worker["role"] == "reward_model"])


@torch.no_grad()
def plain_scores(folder, lines):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    chats = ([{"role": "user", "content": line["output"]}] for line in lines)
    inputs = (tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats)
    return [model(**own).logits[0, -1].log_softmax(-1).max().item() for own in inputs]


@pytest.mark.parametrize(("engine", "placement"), [case("vllm", "two_replicas"), case("sglang", "own_pool")])
def test_a_verl_reward_calls_it_under_ray_on_loopback(one_step, chat_model, tmp_path, monkeypatch, engine, placement):
    """A colocated server has slept and woken before each of the two steps."""
    monkeypatch.setenv("LOOKONCE_TEST_WITNESS", str(tmp_path / "witness.jsonl"))
    settings = {"device": "cpu", **one_step, **enabled(chat_model), **PLACEMENTS[placement], f"{SERVER}.name": engine}
    settings |= {f"{SERVER}.{key}": values[0] for key, values in SETTINGS.items()}
    settings |= {f"{SERVER}.{key}": value for key, value in SWITCHES.items()}
    settings |= {"custom_reward_function.path": served_reward.__file__, "reward.num_workers": 1}
    settings |= {"custom_reward_function.reward_kwargs.model": chat_model, "trainer.total_training_steps": 2}
    settings |= {"trainer.default_local_dir": "run", "trainer.rollout_data_dir": "run/rollouts"}
    with staying_on_loopback(tmp_path) as strace:
        result = command(*as_arguments(settings), prefix=strace, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    run = Run(tmp_path / "run")
    lines = run.rollouts(1) + run.rollouts(2)
    assert [line["score"] for line in lines] == pytest.approx(plain_scores(chat_model, lines), abs=1e-4)

    seen = next(note["settings"] for note in read_lines(tmp_path / "witness.jsonl") if "settings" in note)
    assert [seen[values[1 + (engine == "sglang")]] for values in SETTINGS.values()] == [
        values[0] for values in SETTINGS.values()
    ]
    assert {name: seen[name] for name in SWITCHES_SEEN[engine]} == SWITCHES_SEEN[engine]
    assert_all_ended(workers_of(run.folder))
    assert [own for own in psutil.process_iter(["cwd"]) if own.info["cwd"] == str(tmp_path)] == []


@pytest.mark.exhaustive
@pytest.mark.backend("vllm")
def test_a_dead_server_ends_the_run_though_the_reward_hides_it(train, chat_model, tmp_path, capsys):
    reward = {"path": served_reward.__file__, "name": "kill_the_server"}
    reward["reward_kwargs.manifest"] = tmp_path / "run0/manifest.json"
    changes = {f"reward.custom_reward_function.{key}": value for key, value in reward.items()}
    train(enabled(chat_model) | changes | {"trainer.max_restarts": 0}, status=1)
    assert "reward model's" in capsys.readouterr().err.partition("Failed: ")[2]
    assert [
        child for child in psutil.Process().children(recursive=True) if "vllm" in str(child.cmdline()).lower()
    ] == []

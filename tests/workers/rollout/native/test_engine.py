import shutil
from collections import Counter

import pytest
import torch
import transformers

from tests.support.comparison import BOUND, assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, ROLLOUT, read_lines
from tests.support.samples import EACH_FAMILY, RECORDS
from workers.device import Device
from workers.rollout.native.kv_cache import PAGE_SIZE, PagedCache
from workers.rollout.native.onednn import can_prepack


def responses_by_row(run, step=1):
    return sorted((line["row"], line["response_ids"]) for line in run.rollouts(step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "transforms"),
    [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"repetition_penalty": 1.1}, []),
        (
            {"top_k": 30, "top_p": 0.8, "repetition_penalty": 1.5},
            [transformers.TopKLogitsWarper(30), transformers.TopPLogitsWarper(0.8)],
        ),
    ],
    ids=["temperature", "top_k", "top_p", "penalty", "all"],
)
def test_sampling_settings_reach_the_engine_and_only_temperature_the_trainer(train, checkpoint, changes, transforms):
    """The reference is Transformers' own logits processors."""
    run = train({f"{ROLLOUT}.{key}": value for key, value in {"temperature": 0.6, **changes}.items()})
    oracle = Oracle(checkpoint(), RECORDS, Settings(temperature=0.6))
    penalty = transformers.RepetitionPenaltyLogitsProcessor(changes.get("repetition_penalty", 1.0))
    pipeline = transformers.LogitsProcessorList([penalty, transformers.TemperatureLogitsWarper(0.6), *transforms])
    gaps = []
    for line in run.rollouts():
        response = line["response_ids"]
        with torch.no_grad():
            logits, old = oracle.logits(line["row"], response), oracle.score(line)[0]
        for position, token in enumerate(response):
            so_far = torch.tensor([line["prompt_ids"] + response[:position]])
            sampled_from = pipeline(so_far, logits[None, position]).log_softmax(dim=-1)[0]
            assert line["rollout_log_probs"][position] == pytest.approx(sampled_from[token].item(), abs=BOUND)
        gaps.append((old.exp() - torch.tensor(line["rollout_log_probs"]).exp()).abs())

    (record,) = run.metrics
    assert abs(record["actor/ppo_kl"]) < 1e-5
    assert record["actor/pg_clipfrac"] == 0
    assert record["training/rollout_probs_diff_mean"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-5)
    assert (record["training/rollout_probs_diff_max"] < 1e-5) == (not changes)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_sampled_placeholder_is_an_ordinary_token(train, checkpoint, family, tmp_path):
    """The model is made to sample placeholders. Its head has no bias, so a large constant feature acts as one."""
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    placeholders = {model.config.image_token_id, getattr(model.config, "video_token_id", model.config.image_token_id)}
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 100
        model.lm_head.weight[list(placeholders)] = 0
        model.lm_head.weight[list(placeholders), 0] = 0.8
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)

    run = train({f"{MODEL}.path": folder, "data.max_response_length": 16, f"{ACTOR}.entropy_coeff": 0.1})
    sampled = Counter(token for line in run.rollouts() for token in line["response_ids"])
    assert all(sampled[token] > 5 for token in placeholders)
    assert_run_equals_oracle(run, Oracle(folder, RECORDS, Settings(entropy_coeff=0.1)))


@pytest.mark.slow
def test_draws_depend_on_seed_step_and_row_but_not_on_batching(train):
    still = {f"{ACTOR}.optim.lr": 0, "trainer.total_training_steps": 2}
    run = train(still)
    for changes in (
        {f"{ROLLOUT}.max_num_seqs": 1},
        {f"{ROLLOUT}.max_num_batched_tokens": 1},
        {f"{MODEL}.share_prefix": False},
        {"data.shuffle": False},
    ):
        assert responses_by_row(train(changes)) == responses_by_row(run), changes
    assert responses_by_row(run, step=2) != responses_by_row(run)
    assert responses_by_row(train({"trainer.seed": 2})) != responses_by_row(run)


@pytest.mark.parametrize(
    ("key", "limit", "largest"), [("max_num_seqs", 6, "decode"), ("max_num_batched_tokens", 1, "prefill")]
)
def test_limits_bound_what_runs_at_once(train, key, limit, largest):
    sizes = {"prefill": [], "decode": []}

    def note(module, inputs, _):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 320 and not torch.is_grad_enabled():
            sizes["decode" if len(inputs[0]) <= 12 else "prefill"].append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_hook(note):
        run = train({f"{ROLLOUT}.{key}": limit, f"{ROLLOUT}.ignore_eos": True, f"{ROLLOUT}.enforce_eager": True})
    if largest == "decode":
        assert set(sizes["decode"]) == {6}
    else:
        assert sizes["prefill"][:4] == [len(line["prompt_ids"]) for line in run.rollouts()[::3]]


@pytest.mark.parametrize("family", ["tiny_qwen3vl", pytest.param("tiny_qwen3vl_moe", marks=pytest.mark.slow)])
def test_groups_take_the_place_of_responses_that_end(train, checkpoint, one_step, family):
    changes = {f"{MODEL}.path": checkpoint(family), f"{ROLLOUT}.n": 2, "data.max_response_length": 24}
    changes |= {"data.train_files": f"{one_step['data.train_files']}#12", "data.train_batch_size": 12}
    changes |= {f"{ACTOR}.router_replay.mode": "R3"} if family.endswith("moe") else {}
    sizes = []

    def note(module, inputs, _):
        if isinstance(module, torch.nn.Embedding) and torch.is_inference_mode_enabled():
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_hook(note):
        run = train({**changes, f"{ROLLOUT}.max_num_seqs": 4, f"{ROLLOUT}.enforce_eager": True})
    fed = [len(line["response_ids"]) for line in run.rollouts()]
    assert max(sizes) == 4 and sum(sizes) == sum(fed)
    assert len(sizes) < sum(max(fed[first : first + 4]) for first in range(0, len(fed), 4))
    assert responses_by_row(run) == responses_by_row(train(changes))
    assert run.metrics[0]["training/rollout_probs_diff_max"] < 1e-5


def test_the_cache_stays_within_the_engines_share_of_the_device(train, checkpoint, monkeypatch, caplog):
    """The memory fraction has room for the weights, their prepacked copy, and 11 pages."""
    settings = {f"{ROLLOUT}.ignore_eos": True}
    free = train(settings)
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint())
    per_token = sum(2 * 4 * layer.self_attn.k_proj.out_features for layer in model.model.language_model.layers)
    budget = 11 * PAGE_SIZE * per_token
    weights = model.num_parameters()
    if can_prepack(Device("cpu", torch.float32)):
        products = [*model.model.language_model.layers.parameters(), model.lm_head.weight]
        weights += sum(weight.numel() for weight in products if weight.ndim == 2)
    held, clear = [], PagedCache.clear

    def watched(cache):
        held.append(sum(states.nbytes for states in cache.layers))
        clear(cache)

    monkeypatch.setattr(PagedCache, "clear", watched)
    monkeypatch.setattr("workers.rollout.native.engine.device_memory", lambda _: 4 * (4 * weights + budget))
    run = train({**settings, f"{ROLLOUT}.gpu_memory_utilization": 0.25})
    assert 0.7 * budget < max(held) <= budget
    assert responses_by_row(run) == responses_by_row(free)
    assert "one group at a time" not in caplog.text
    held.clear()
    train({**settings, f"{ROLLOUT}.gpu_memory_utilization": 0.01})
    assert max(held) < 0.7 * budget and "one group at a time" in caplog.text


def test_responses_end_at_the_first_stop_token(train, checkpoint):
    stops = {*range(0, 320, 6), transformers.AutoTokenizer.from_pretrained(checkpoint()).eos_token_id}
    for line in train().rollouts():
        *body, last = line["response_ids"]
        assert not stops & set(body)
        assert last in stops or len(line["response_ids"]) == 8


@pytest.mark.slow
def test_long_responses_outgrow_the_first_allocation_and_the_query_block(train, checkpoint):
    changes = {f"{ROLLOUT}.ignore_eos": True, f"{ROLLOUT}.n": 2, "data.train_batch_size": 1, "data.shuffle": False}
    run = train({**changes, "data.max_response_length": 300})
    assert [len(line["response_ids"]) for line in run.rollouts()] == [300, 300]
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_greedy_validation_equals_generate(train, checkpoint, one_step, family, tmp_path):
    validation = {"data.val_files": one_step["data.train_files"], "trainer.validation_data_dir": tmp_path / "val"}
    train({f"{MODEL}.path": checkpoint(family), **validation})
    oracle = Oracle(checkpoint(family), RECORDS)
    for line in read_lines(tmp_path / "val" / "0.jsonl"):
        assert oracle.greedy(line["row"], 8) == line["response_ids"]

"""Compares `perf/flops/*` with PyTorch's own count of the updates' operations, and checks the rates derived from it."""

import itertools
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, SEQUENCE
from tests.support.samples import RECORDS, records_for, write_records
from trainer.metrics.throughput import known_peak
from workers.models.delta_net.inputs import unit_queries_and_keys
from workers.models.delta_net.rule import ChunkedRule
from workers.training.fsdp.backend import FSDPBackend

aten = torch.ops.aten
exhaustive = pytest.mark.exhaustive
# Equal lengths leave attention no padding. Then only the logits are computed twice.
PLAIN = {f"{MODEL}.enable_gradient_checkpointing": False, f"{ROLLOUT}.ignore_eos": True}


def attention(query, key, is_causal, mask):
    """Counts one forward pass. PyTorch has no formula for the CPU's kernel, and its others count masked pairs."""
    visible = torch.ones(*query.shape[:-1], key.shape[-2], dtype=torch.bool)
    visible = visible.tril() if is_causal else visible
    return 4 * query.shape[-1] * int((visible if mask is None else visible & (mask == 0)).sum())


def forward(query, key, value, dropout=0.0, is_causal=False, *, attn_mask=None, **_):
    return attention(query, key, is_causal, attn_mask)


def backward(gradient, query, key, value, output, sums, dropout, is_causal, *, attn_mask=None, **_):
    return 2 * attention(query, key, is_causal, attn_mask)


def grouped(left, right, *_, **__):
    return 2 * math.prod(left) * right[-1]


def unless_depthwise(operator, groups_at):
    """PyTorch's own formula, but nothing for a delta net's convolution, which is elementwise."""

    def count(*arguments, **options):
        return 0 if arguments[groups_at] > 1 else flop_registry[operator](*arguments, **options)

    count._get_raw = True
    return count


def rule_by_token(rule, query, key, value, log_decay, beta, state):
    """Runs `ChunkedRule`'s sequences by the rule's definition, which is the work that counts."""
    query, key = unit_queries_and_keys(query, key, value.shape[1])
    starts, outputs, finals = rule.tokens[: len(rule.order), 0].sort().values.tolist(), [], []
    for number, span in enumerate(itertools.pairwise([*starts, len(value)])):
        memory = torch.zeros(*key.shape[1:], value.shape[2], requires_grad=True) if state is None else state[number]
        for token in range(*span):
            memory = memory * log_decay[token, :, None, None].exp()
            written = beta[token, :, None, None] * (value[token, :, None] - key[token, :, None] @ memory)
            memory = memory + key[token, :, :, None] @ written
            outputs.append((query[token, :, None] @ memory)[:, 0])
        finals.append(memory)
    return torch.stack(outputs), torch.stack(finals)


forward._get_raw = backward._get_raw = True  # They get tensors, not shapes.
FORMULAS = {
    aten._scaled_dot_product_flash_attention_for_cpu: forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    aten._grouped_mm: grouped,
    aten.convolution: unless_depthwise(aten.convolution, 8),
    aten.convolution_backward: unless_depthwise(aten.convolution_backward, 9),
    aten.addmm_: lambda total, left, right, **_: grouped(left, right),
}


@pytest.fixture
def counted(monkeypatch):
    """Collects PyTorch's count over each role's updates, without the second forward of the logits."""
    totals, update = {"actor": 0, "critic": 0}, FSDPBackend.update

    def watched(backend, batches, *arguments):
        with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
            result = update(backend, batches, *arguments)
        labels = sum(len(response) for batch in batches for group in batch.groups for response in group.responses)
        again = 2 * labels * sum(weight.numel() for weight in backend.root.model.get_output_embeddings().parameters())
        totals["critic" if backend.spec.is_critic else "actor"] += counter.get_total_flops() - again
        return result

    monkeypatch.setattr(FSDPBackend, "update", watched)
    return totals


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("tiny_qwen3vl_moe", {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2}),
        ("tiny_qwen25vl", {f"{MODEL}.freeze": "[vision]", f"{MODEL}.feature_cache_gb": 0}),
        pytest.param("tiny_qwen3vl", {f"{MODEL}.freeze": "[vision]", "algorithm": "ppo"}, marks=exhaustive),
        pytest.param("tiny_qwen3vl", {f"{MODEL}.freeze": "[vision,aligner]"}, marks=exhaustive),
        pytest.param("tiny_qwen3vl", {f"{MODEL}.share_prefix": False, f"{ACTOR}.ppo_epochs": 2}, marks=exhaustive),
        pytest.param("tiny_qwen25vl", {}, marks=exhaustive),
        pytest.param("tiny_smolvlm", {}, marks=exhaustive),
        pytest.param("tiny_smolvlm", {f"{MODEL}.freeze": "[language]"}, marks=exhaustive),
        pytest.param("tiny_gemma3", {}, marks=pytest.mark.slow),
        pytest.param("tiny_qwen35_moe", {}, marks=exhaustive),
        pytest.param("tiny_qwen3_moe", {}, marks=exhaustive),
    ],
    ids=str,
)
def test_the_count_is_pytorchs(train, checkpoint, counted, monkeypatch, tmp_path, family, changes):
    monkeypatch.setattr(ChunkedRule, "__call__", rule_by_token)
    rows = write_records(tmp_path / "rows.parquet", records_for(family))
    (record,) = train({**PLAIN, f"{MODEL}.path": checkpoint(family), "data.train_files": rows, **changes}).metrics
    assert counted["actor"] > 0
    for role, total in counted.items():  # The rest is the rotary table's product.
        assert record.get(f"perf/flops/{role}", 0) == pytest.approx(total, rel=1e-4)


@pytest.mark.slow
def test_lora_and_skipped_groups(train, counted, backends, tmp_path):
    rows = [{**row, "data_source": "tied" if number % 2 else "varied"} for number, row in enumerate(RECORDS)]
    changes = {"data.train_files": write_records(tmp_path / "rows.parquet", rows), f"{MODEL}.lora_rank": 4}
    changes |= {"reward.custom_reward_function.name": "score_unless_tied", f"{MODEL}.freeze": "[vision,aligner]"}
    (record,) = train({**PLAIN, **changes}).metrics
    assert record["perf/saved_tokens/zero_advantage"] > 0
    # The count includes the gradient of the first layer's input, which nothing before that layer needs here.
    first = backends[0].root.model.model.language_model.layers[0].self_attn
    entry = [
        module for layer in (first.q_proj, first.k_proj, first.v_proj) for module in (layer.base_layer, layer.lora_A)
    ]
    size = sum(weight.numel() for layer in entry for weight in layer.parameters())
    surplus = 2 * size * record["perf/saved_tokens/old_pass"]
    assert record["perf/flops/actor"] == pytest.approx(counted["actor"] + surplus, rel=1e-4)


def test_rates_need_a_peak_and_recomputation_is_not_work(train):
    (plain,) = train({f"{MODEL}.enable_gradient_checkpointing": False}).metrics
    (record,) = train({"trainer.device_peak_tflops": 0.5}).metrics
    assert "perf/mfu/actor" not in plain
    assert record["perf/flops/actor"] == plain["perf/flops/actor"]
    tokens, update = record["perf/total_num_tokens"], record["timing_s/update_actor"]
    assert record["perf/mfu/actor"] == pytest.approx(record["perf/flops/actor"] / update / 0.5e12)
    assert record["perf/throughput"] == pytest.approx(tokens / record["timing_s/step"])
    assert record["timing_per_token_ms/update_actor"] == pytest.approx(1000 * update / tokens)
    generated = 12 * record["response_length/mean"]
    assert record["timing_per_token_ms/gen"] == pytest.approx(1000 * record["timing_s/gen"] / generated)


@exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        {SEQUENCE: 2},
        pytest.param(
            {"strategy": "megatron", f"{ACTOR}.megatron.pipeline_model_parallel_size": 2},
            marks=pytest.mark.backend("megatron"),
        ),
    ],
    ids=str,
)
def test_ranks_that_share_a_row_count_it_once(train, layout):
    (alone,), (split,) = (train(changes).metrics for changes in ({}, {RANKS: 2, **layout}))
    assert split["perf/flops/actor"] == alone["perf/flops/actor"]


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A1000", None),
        ("CPU, 2 threads", None),
    ],
)
def test_peaks_by_name(name, peak):
    assert known_peak(name, torch.bfloat16) == peak
    assert known_peak(name, torch.float32) is None

"""Tests of the policy on packed groups."""

import shutil

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.support.comparison import BOUND
from tests.support.oracle import Oracle, plain_inputs
from tests.support.reading import prompts_of
from tests.support.runs import MODEL
from tests.support.samples import RECORDS, noise, record, write_records
from trainer.layout.specs import model_specs
from workers.actor import ActorWorker
from workers.batch import Group, Prompt, Response
from workers.cluster.worker_process import WorkerProcess
from workers.models.families.loading import family_from_json
from workers.models.layouts import LayoutMaker
from workers.models.packing import pack, packed_spans
from workers.rank import ROLE, RankContext

# The first two are equally long. Of three prompts, the positions are [3 axes, 3 prompts, ...] in other frameworks.
ROWS = [record("<image>Find x.", [noise(150, 70)]), record("<image>Find y.", [noise(70, 150)]), *RECORDS[2:]]


@pytest.fixture
def policy_and_prompts(check, tmp_path):
    def load(folder):
        changes = {f"{MODEL}.path": folder, "device": "cpu"}
        job, host = check(write_records(tmp_path / "rows.parquet", ROWS), changes), WorkerProcess(0)
        spec = model_specs(job.config)["actor"]
        host.create(ROLE, RankContext, (1, spec.device, 0))
        return ActorWorker(host, spec, job.config.actor_rollout_ref.actor.optim, 1.0, {}).backend.root, prompts_of(job)

    return load


def answered(prompt, ids=(11, 12, 13)):
    return Group(prompt, (Response.sampled(ids, [0.0] * len(ids), ()),))


@pytest.mark.parametrize("family", ["tiny_qwen3vl", pytest.param("tiny_qwen25vl", marks=pytest.mark.slow)])
@torch.no_grad()
def test_positions_are_packed_with_their_tokens_and_neighbours_stay_apart(policy_and_prompts, checkpoint, family):
    (policy, prompts), oracle = policy_and_prompts(checkpoint(family)), Oracle(checkpoint(family), ROWS)
    assert len(prompts[0]) == len(prompts[1])
    positions = []
    for row in ROWS:
        inputs = plain_inputs(oracle.processor, row)
        ids, kinds = (
            torch.cat([inputs[name], torch.zeros(1, 2, dtype=torch.long)], 1)
            for name in ("input_ids", "mm_token_type_ids")
        )
        positions.append(
            oracle.model.model.get_rope_index(ids, kinds, image_grid_thw=inputs["image_grid_thw"])[0][:, 0]
        )
    expected = torch.stack([oracle.score({"row": row, "response_ids": [11, 12, 13]})[0] for row in range(4)])
    for count in (1, 2, 3, 4):
        packed = pack(list(map(answered, prompts[:count])), "cpu", policy.layouts)
        assert torch.equal(packed.inputs.positions, torch.cat(positions[:count], dim=1))
        assert (policy(packed).log_probs - expected[:count]).abs().max() <= BOUND

    before = policy(pack([answered(prompts[0]), answered(prompts[2])], "cpu", policy.layouts)).log_probs
    after = policy(pack([answered(prompts[1], (21, 22, 23)), answered(prompts[2])], "cpu", policy.layouts)).log_probs
    assert (after[0] - before[0]).abs().max() > 0.1
    assert torch.equal(after[1], before[1])


def test_the_spans_say_where_the_tokens_are_packed():
    def prompt(*ids):
        return Prompt(0, torch.tensor(ids), torch.zeros(len(ids), dtype=torch.bool), torch.arange(len(ids))[None], ())

    responses = tuple(Response.sampled(ids, [0.0] * len(ids), ()) for ids in ([3, 4, 5], [6], [7, 8]))
    groups = [Group(prompt(1, 2), responses), Group(prompt(9), ()), answered(prompt(10), (11, 12))]
    ids = pack(groups, "cpu", LayoutMaker(family_from_json({"model_type": "llama"}).decoder)).inputs.token_ids
    found = [[ids[list(span)].tolist() for span in (first, *rest)] for first, rest in packed_spans(groups)]
    assert found == [[[1, 2], [3, 4], [], [7]], [[9]], [[10], [11]]]


def test_the_experts_work_does_not_grow_with_their_number(policy_and_prompts, checkpoint, tmp_path):
    def grouped_product(left, right, *_, **__):
        # [tokens, in] x [experts, in, out], or for the weights' gradient [out, tokens] x [tokens, in].
        return 2 * left[0] * left[1] * right[-1]

    flops = []
    for experts in (4, 32):
        folder = shutil.copytree(checkpoint("tiny_qwen3vl_moe"), tmp_path / str(experts))
        config = transformers.AutoConfig.from_pretrained(folder)
        config.text_config.num_local_experts = config.text_config.num_experts = experts
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        policy, prompts = policy_and_prompts(folder)
        assert len(policy.model.model.language_model.layers[0].mlp.experts.down_proj) == experts
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped_product}) as counter:
            log_probs = policy(pack([answered(prompts[0])], "cpu", policy.layouts)).log_probs[0]
            log_probs.sum().backward()
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten._grouped_mm])
        expected = Oracle(folder, ROWS).score({"row": 0, "response_ids": [11, 12, 13]})[0]
        assert (log_probs - expected).abs().max() <= BOUND
    # Forward and two gradients, of 2 experts a token, with 3 matrices each, in 3 layers.
    assert flops == [3 * 2 * (len(prompts[0]) + 2) * 2 * 3 * 128 * 48 * 3] * 2

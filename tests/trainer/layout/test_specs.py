import os

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook

from conf.errors import ConfigError
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, SEQUENCE
from trainer.cli.compose import compose_runs
from trainer.layout.placement import fit_to_hardware, pool_shapes
from trainer.layout.specs import model_specs
from workers.rank import RankContext

OWN_ENGINE = "actor_rollout_ref.hybrid_engine=false"


def placed(devices_by_node, *arguments):
    (config,) = compose_runs(["device=gpu", *arguments])
    config = fit_to_hardware(config, devices_by_node, "The cluster")
    return {role: (shape.nodes, shape.per_node) for role, shape in pool_shapes(config).items()}


def test_ranks_default_to_the_devices_found():
    assert placed([0, 8]) == {"actor": (1, 8)}
    assert placed([8, 4], "trainer.nnodes=2") == {"actor": (2, 4)}
    assert placed([8], OWN_ENGINE) == {"actor": (1, 4), "rollout": (1, 4)}
    assert placed([8], OWN_ENGINE, "rollout.n_gpus_per_node=2") == {"actor": (1, 6), "rollout": (1, 2)}
    assert placed([8], "reward.num_gpus=0.5") == {"actor": (1, 7)}


def test_pools_that_could_never_be_placed():
    with pytest.raises(ConfigError, match=r"1 x 16 for the actor\. The cluster has 2 nodes with 8, 8 GPU"):
        placed([8, 8], "trainer.n_gpus_per_node=16")
    with pytest.raises(ConfigError, match="2 x 8 for the actor, 1 x 8 for the rollout"):
        placed([8, 8], "trainer.nnodes=2", "trainer.n_gpus_per_node=8", OWN_ENGINE)


def test_the_30b_model_takes_one_node_of_16_npus_or_says_how_to_join_two():
    headline = ("model=qwen3vl_30b", "device=npu")
    assert placed([16], *headline) == {"actor": (1, 16)}
    assert placed([8, 8], *headline) == {"actor": (2, 8)}
    with pytest.raises(ConfigError, match=r"ray start --head.*ray start --address=.*ray_kwargs\.ray_init\.address="):
        placed([8], *headline)


def test_verls_spellings_and_what_follows_the_actor():
    arguments = ["device=npu", "strategy=fsdp", "algorithm=ppo", f"{ACTOR}.use_kl_loss=true", f"{FSDP}.dtype=float16"]
    arguments += [f"{ACTOR}.ulysses_sequence_parallel_size=4", "critic.model.fsdp_config.dtype=bf16"]
    (config,) = compose_runs([*arguments, "critic.ulysses_sequence_parallel_size=1"])
    specs = model_specs(config)
    assert {role: (spec.sequence_size, str(spec.device.compute_dtype)) for role, spec in specs.items()} == {
        "actor": (4, "torch.float16"),
        "ref": (4, "torch.float16"),
        "critic": (1, "torch.bfloat16"),
    }
    assert specs["actor"].device.kind == "npu"


@pytest.mark.slow
def test_layouts_that_are_refused_before_anything_starts(refused):
    ray = {"trainer.executor": "ray", "device": "cpu"}
    message = refused({**ray, RANKS: 6, f"{FSDP}.fsdp_size": 4, SEQUENCE: 3})
    assert "fsdp_size is 4, which does not divide the actor's ranks, 6." in message
    assert "attention heads, 4." in message and f"{SEQUENCE}=2" in message
    assert "This machine has 1 node." in refused({**ray, "trainer.nnodes": 2})
    assert "Set trainer.executor=ray" in refused({"trainer.executor": "inline", RANKS: 2})
    assert "hybrid_engine=false" in refused({f"{ROLLOUT}.nnodes": 1})
    assert "Only Ray reads" in refused({"ray_kwargs.ray_init.runtime_env.working_dir": "."})


def test_inline_workers_get_the_users_variables_which_stay_secret(train, tmp_path):
    (tmp_path / "reward.py").write_text("import os\ndef compute_score(**row): return len(os.environ['PRIZE'])")
    variables = {
        f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}": value
        for name, value in (("PRIZE", "0.10"), ("HF_TOKEN", 12321))
    }
    run = train({"reward.custom_reward_function.path": tmp_path / "reward.py", "trainer.save_freq": 1, **variables})
    assert run.metrics[0]["critic/score/mean"] == 4
    assert "PRIZE" not in os.environ
    assert "HF_TOKEN: <hidden>" in (run.folder / "config.yaml").read_text()
    assert '"HF_TOKEN": "<hidden>"' in (run.folder / "global_step_1/checkpoint.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "budget", "switch"),
    [
        (f"{ACTOR}.ppo_micro_batch_size_per_gpu", f"{ACTOR}.ppo_max_token_len_per_gpu", f"{ACTOR}.use_dynamic_bsz"),
        ("critic.ppo_micro_batch_size_per_gpu", "critic.ppo_max_token_len_per_gpu", "critic.use_dynamic_bsz"),
        *(
            [
                f"actor_rollout_ref.{role}.log_prob_{key}"
                for key in ("micro_batch_size_per_gpu", "max_token_len_per_gpu", "use_dynamic_bsz")
            ]
            for role in ("ref", "rollout")
        ),
    ],
    ids=["actor", "critic", "ref", "old"],
)
def test_a_token_budget_wins_over_a_size_when_asked_to(train, size, budget, switch):
    """A group that is split computes its prompt again."""
    every_pass = {"algorithm": "ppo", "algorithm.use_kl_in_reward": True, "data.train_batch_size": 1, size: 1}
    by_size, roomy, tight = (
        train({**every_pass, **changes}).metrics[0]["perf/computed_tokens"]
        for changes in ({}, {switch: True}, {switch: True, budget: 1})
    )
    assert roomy < tight == by_size


@pytest.mark.slow
@pytest.mark.parametrize(("reshard", "prefetch"), [(True, False), (False, True)])
def test_resharding_and_prefetching_happen_when_asked_for(train, backends, reshard, prefetch):
    first_is_sharded = set()

    def after_forward(module, *_):
        if isinstance(module, FSDPModule) and module is backends[0].units[-2]:
            first_is_sharded.add(isinstance(next(backends[0].units[-3].parameters()), DTensor))

    changes = {
        f"{MODEL}.enable_gradient_checkpointing": False,
        f"{FSDP}.reshard_after_forward": reshard,
        f"{FSDP}.forward_prefetch": prefetch,
    }
    with register_module_forward_hook(after_forward), torch.profiler.profile() as profile:
        train({**changes, f"{FSDP}.offload_policy": True, "data.train_batch_size": 1, "data.max_response_length": 2})
    assert first_is_sharded == {reshard}
    assert any("forward_prefetch" in event.key for event in profile.key_averages()) == prefetch


def test_a_run_folder_that_a_rank_cannot_see(refused, monkeypatch):
    def path_exists(rank, path):
        return False

    monkeypatch.setattr(RankContext, "path_exists", path_exists)
    assert "a folder that all nodes share" in refused({})

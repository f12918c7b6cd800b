"""The checks on a Megatron job, which need no Megatron."""

import importlib.util

import pytest

from conf.errors import ConfigError
from tests.support.megatron_runs import MEGATRON, layout
from tests.support.reading import checked_job
from tests.support.runs import ACTOR, FSDP, MODEL, as_arguments
from tests.support.samples import TEXT_RECORDS, write_records
from tests.support.tiny_models import text
from trainer.cli.compose import compose_runs
from trainer.layout.specs import model_specs
from workers.specs.megatron import Sizes, check_installed

# A running cluster's nodes are not asked for Megatron before it is joined.
ELSEWHERE = {"ray_kwargs.ray_init.address": "127.0.0.1:1", "device": "cpu"}
MOE, DENSE = "tiny_qwen3vl_moe", "tiny_qwen3vl"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        (DENSE, layout(3, pp=3), "the first the 2 that DeepStack adds image features to. Use fewer stages"),
        (
            MOE,
            layout(8, tp=2, pp=2, ep=4, etp=2),
            "pipeline_model_parallel_size is 2 x 4 x 2 = 16, which does not divide the actor's ranks, 8",
        ),
        pytest.param(DENSE, layout(3, tp=2), "= 2, which does not divide the actor's ranks, 3", marks=slow),
        pytest.param(DENSE, layout(8, tp=4, cp=2), "does not divide the attention heads, 4", marks=slow),
        pytest.param(MOE, layout(3, ep=3), "does not divide the experts, 4", marks=slow),
        pytest.param(DENSE, layout(2, ep=2), "has no experts", marks=slow),
        pytest.param("tiny_qwen35", layout(4, tp=4), "does not divide the delta nets' key heads, 2", marks=slow),
        pytest.param(
            MOE,
            layout(1) | {f"{MEGATRON}.override_transformer_config.moe_z_loss_coeff": 0.001},
            "moe_z_loss_coeff would change the update",
            marks=slow,
        ),
        pytest.param("tiny_smolvlm", layout(1), "idefics3 does not train with Megatron", marks=slow),
        pytest.param(
            DENSE,
            layout(2, tp=2) | {"algorithm": "ppo", "critic.megatron.tensor_model_parallel_size": 1},
            "the actor and the critic differ",
            marks=slow,
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_laid_out_is_refused(one_step, checkpoint, family, changes, expected):
    with pytest.raises(ConfigError, match=expected):
        checked_job({**one_step, **ELSEWHERE, f"{MODEL}.path": checkpoint(family), **changes})


@slow
@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, "attention_bias=true and mlp_bias=true does not train"),
        ("qwen25", {"hidden_act": "gelu"}, "hidden_act=gelu does not train"),
        ("qwen3_moe", {"mlp_only_layers": [1], "intermediate_size": 127}, "does not divide the MLP width, 127"),
    ],
    ids=["biases", "activation", "dense_among_experts"],
)
def test_a_config_that_megatrons_layers_cannot_follow_is_refused(one_step, tmp_path, name, config, expected):
    text.write(tmp_path, name, **config)
    job = {f"{MODEL}.path": tmp_path, "data.train_files": write_records(tmp_path / "rows.parquet", TEXT_RECORDS)}
    with pytest.raises(ConfigError, match=expected):
        checked_job({**one_step, **ELSEWHERE, **job, **layout(2, tp=2)})


def test_verls_spelling_and_what_the_other_roles_inherit():
    settings = {**layout(8, tp=2, ep=4), "algorithm": "ppo", f"{ACTOR}.use_kl_loss": True, "critic.strategy": "fsdp2"}
    settings |= {"model_engine": settings.pop("strategy"), f"+{MEGATRON}.override_transformer_config.a": 1}
    (config,) = compose_runs(as_arguments({"device": "cpu", **{k: v for k, v in settings.items() if k != "strategy"}}))
    specs = model_specs(config)
    assert specs["actor"].megatron.sizes == specs["ref"].megatron.sizes == Sizes(tensor=2, expert=4)
    assert specs["ref"].megatron.overrides == {"a": 1}
    assert specs["critic"].megatron is None


def test_verls_section_of_lora_keys():
    keys = {"rank": 4, "alpha": 8, "lora_A_init_method": "kaiming", "target_modules": "[q_proj]"}
    (config,) = compose_runs(as_arguments({"device": "cpu"} | {f"{MODEL}.lora.{key}": keys[key] for key in keys}))
    model = config.actor_rollout_ref.model
    assert (model.lora_rank, model.lora_alpha, model.target_modules) == (4, 8, ["q_proj"])


@slow
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({f"{MEGATRON}.param_offload": True}, "its Megatron keys have no effect"),
        (layout(1) | {f"{FSDP}.param_offload": True}, "fsdp_config has no effect"),
        (
            layout(1)
            | {f"{MODEL}.lora.rank": 2, f"{ACTOR}.use_kl_loss": True, "actor_rollout_ref.ref.megatron.dtype": "bf16"},
            "ref.megatron has no effect",
        ),
    ],
    ids=["fsdp2", "megatron", "reference_under_lora"],
)
def test_the_other_backends_keys_are_named(one_step, caplog, changes, expected):
    checked_job({**one_step, **ELSEWHERE, **changes})
    assert expected in caplog.text


def test_a_missing_megatron_or_mindspeed_is_refused():
    with pytest.raises(ConfigError, match=r"MindSpeed, which cannot be installed beside LookOnce.*strategy=fsdp2"):
        check_installed("npu")
    if not importlib.util.find_spec("megatron"):
        with pytest.raises(ConfigError, match=r"pip install -e '\.\[megatron\]'"):
            check_installed("cuda")

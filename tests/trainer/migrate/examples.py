"""Jobs like the peers' examples, each with the settings that it must come to."""

from tests.support.distillation import LOSS
from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT

OPTIM, MEGATRON, TURNS = f"{ACTOR}.optim", f"{ACTOR}.megatron", f"{ROLLOUT}.multi_turn"
REF, CORRECTION = "actor_rollout_ref.ref", "algorithm.rollout_correction"
SLIME = """--hf-checkpoint /m/Qwen3-4B --ref-load /m/Qwen3-4B_torch_dist --prompt-data rows.jsonl --apply-chat-template
    --input-key prompt --label-key answer --rollout-batch-size 4 --n-samples-per-prompt 4 --lr-decay-style constant
    --swiglu --num-layers 36 --attention-dropout 0.0 --balance-data """
SWIFT = """--model Qwen/Qwen2.5-VL-3B-Instruct --dataset rows.jsonl --per_device_train_batch_size 4
    --num_generations 4 --dataset_num_proc 4 """
RLHF = f"NPROC_PER_NODE=2 swift rlhf --rlhf_type grpo --tuner_type full {SWIFT}"
SERVER = "--use_vllm true --vllm_mode server --vllm_server_host 127.0.0.1 "
COMMENTED_SERVER = """# First start the server, with swift rollout as here:
# CUDA_VISIBLE_DEVICES=2,3 \\
# swift rollout \\
#     --model Qwen/Qwen2.5-VL-3B-Instruct --vllm_data_parallel_size 2 \\
#     --external_plugins /own/zoom.py --multi_turn_scheduler zoom_in --max_turns 5 --vllm_max_model_len 8192
"""

EXAMPLES = {
    "slime_dapo": (
        f"python train.py {SLIME} --colocate --rm-type dapo --reward-key score --over-sampling-batch-size 8 "
        "--dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std "
        "--calculate-per-token-loss --eps-clip-high 0.28 --rollout-stop '</answer>' --rollout-stop-token-ids 7 9",
        {
            "reward.functions": ["pkg://workers.reward.builtin.verl_scores:dapo_score"],
            "algorithm.filter_groups.enable": True,
            "data.gen_batch_size": 8,
            f"{ACTOR}.loss_agg_mode": "token-mean",
            f"{ROLLOUT}.stop": ["</answer>"],
            f"{ROLLOUT}.stop_token_ids": [7, 9],
            "trainer.v1.trainer_mode": "sync",
        },
    ),
    "slime_async": (
        f"python train_async.py {SLIME} --rollout-num-gpus 4 --use-rollout-logprobs",
        {"trainer.v1.trainer_mode": "separate_async", "trainer.v1.separate_async.num_warmup_batches": None}
        | {f"{CORRECTION}.bypass_mode": True, f"{CORRECTION}.rollout_is": None},
    ),
    "slime_fully_async": (
        f"python train_async.py {SLIME} --rollout-num-gpus 4 "
        "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async",
        {"trainer.v1.separate_async.num_warmup_batches": 1, f"{CORRECTION}.rollout_is": "token"},
    ),
    "slime_partial": (
        f"python train.py {SLIME} --colocate --partial-rollout --over-sampling-batch-size 12 --use-tis --tis-clip 3",
        {"trainer.v1.trainer_mode": "colocate_async", "trainer.v1.colocate_async.num_warmup_batches": 2}
        | {f"{CORRECTION}.rollout_is_threshold": 3},
    ),
    "slime_options": (
        f"python train.py {SLIME} --colocate --rm-type deepscaler --use-kl-loss --kl-loss-coef 0.01 --use-unbiased-kl "
        "--ref-update-interval 20 --use-opsm --normalize-advantages",
        {
            f"{ACTOR}.use_unbiased_kl": True,
            f"{REF}.sync_ref_model": True,
            f"{REF}.ref_model_sync_steps": 20,
            f"{REF}.ref_model_mixup_alpha": 1,
            f"{ACTOR}.off_policy_sequence_mask_delta": 1e-4,
            "algorithm.normalize_advantages": True,
        },
    ),
    "slime_ppo": (
        f"python train.py {SLIME} --advantage-estimator ppo --critic-lr 1e-5 --num-critic-only-steps 2 "
        "--weight-decay 0.1",
        {"algorithm.adv_estimator": "gae", "trainer.critic_warmup": 3}
        | {"critic.optim.lr": 1e-5, "critic.optim.weight_decay": 0.1},
    ),
    "slime_long_context": (
        "python train.py --hf-checkpoint /m/Qwen3.5-27B --tensor-model-parallel-size 4 --context-parallel-size 4 "
        "--spec slime_plugins.models.qwen3_5 get_qwen3_5_spec --sglang-speculative-algorithm EAGLE",
        {f"{MEGATRON}.context_parallel_size": 2},  # The model has 24 heads.
    ),
    "swift_rloo": (
        f"{RLHF} --advantage_estimator rloo --beta 0.001 --reward_funcs accuracy --overlong_filter true",
        {
            "algorithm.adv_estimator": "rloo",
            "algorithm.scale_rewards": None,
            "algorithm.use_kl_in_reward": True,
            "algorithm.kl_penalty": "k1",
            "algorithm.kl_ctrl.kl_coef": 0.001,
            f"{ACTOR}.use_kl_loss": False,
            "algorithm.mask_truncated_completions": True,
            f"{ROLLOUT}.top_p": 1,
        },
    ),
    "swift_reinforce": (
        f"{RLHF} --advantage_estimator reinforce_plus_plus --rollout_importance_sampling_mode sequence_truncate",
        {"algorithm.adv_estimator": "reinforce_plus_plus_baseline", "algorithm.whiten_over": "responses"}
        | {"algorithm.use_kl_in_reward": True, f"{CORRECTION}.rollout_is": "geometric"},
    ),
    "swift_cispo": (
        f"{RLHF} --loss_type cispo --epsilon_high 5 --scale_rewards batch --top_entropy_quantile 0.2 --min_p 0.05 "
        "--rollout_importance_sampling_mode token_mask",
        {
            f"{ACTOR}.policy_loss.loss_mode": "cispo",
            f"{ACTOR}.loss_agg_mode": "token-mean",
            f"{ACTOR}.clip_ratio_low": 1,
            f"{ACTOR}.clip_ratio_high": 4,
            "algorithm.scale_rewards": "batch",
            f"{ACTOR}.top_entropy_quantile": 0.2,
            f"{ROLLOUT}.min_p": 0.05,
            f"{CORRECTION}.rollout_is_threshold": "0_2.0",
        },
    ),
    "swift_gdpo": (
        f"{RLHF} --scale_rewards gdpo --reward_funcs accuracy format --freeze_vit false --vit_lr 1e-7 --aligner_lr 1 "
        '--sync_ref_model true --steps_per_generation 4 --columns \'{"truth": "solution"}\'',
        {
            "algorithm.adv_estimator": "gdpo",
            f"{OPTIM}.vit_lr": 1e-7,
            f"{OPTIM}.aligner_lr": None,
            f"{REF}.ref_model_sync_steps": 128,  # 512 updates, at 4 a step.
            "data.answer_key": "truth",
        },
    ),
    "swift_async": (
        f"{RLHF} {SERVER} --async_generate true --rollout_importance_sampling_mode sequence_mask "
        "--rollout_importance_sampling_threshold 4 --off_policy_sequence_mask_delta 0.5",
        {
            "trainer.v1.trainer_mode": "separate_async",
            f"{CORRECTION}.rollout_is": "token",
            f"{CORRECTION}.rollout_rs": "seq_mean_k1",
            f"{CORRECTION}.rollout_rs_threshold": "0.25_1000000000",
            f"{ACTOR}.off_policy_sequence_mask_source": "rollout",
        },
    ),
    "swift_scheduler_on_the_server": (
        f"{COMMENTED_SERVER}\n{RLHF} {SERVER} --max_completion_length 1024 --reward_funcs cosine",
        {
            f"{TURNS}.environment": "zoom_in",
            f"{TURNS}.plugins": ["/own/zoom.py"],
            f"{TURNS}.max_assistant_turns": 5,
            f"{TURNS}.max_tokens_per_turn": 1024,
            "data.max_response_length": 8192,
            "reward.kwargs": {"cosine": {"cosine_max_len": 1024}},
            f"{ROLLOUT}.n_gpus_per_node": 2,
        },
    ),
    "swift_gym": (
        f"{RLHF} --external_plugins lake.py --multi_turn_scheduler gym_scheduler --gym_env lake --max_turns 10 "
        "--completion_length_limit_scope total --reward_funcs format --reward_weights 0.1 1",
        {f"{TURNS}.environment": "lake", f"{TURNS}.max_tokens_per_turn": None, "data.max_response_length": 512}
        | {"reward.functions": ["format", "environment"], "reward.weights": [0.1, 1]},
    ),
    "swift_gkd": (
        f"NPROC_PER_NODE=2 swift rlhf --rlhf_type gkd --train_type full {SWIFT} --teacher_model a/teacher --lmbda 1 "
        "--beta 1 --seq_kd false --teacher_deepspeed zero3",
        {f"{LOSS}.loss_mode": "jsd", f"{LOSS}.jsd_beta": 1, "data.train_batch_size": 16, f"{ROLLOUT}.n": 1},
    ),
    "swift_megatron_3": (
        "NPROC_PER_NODE=8 megatron rlhf --rlhf_type grpo --model Qwen/Qwen3-30B-A3B --load_safetensors true --finetune "
        "--global_batch_size 64 --steps_per_generation 4 --micro_batch_size 2 --expert_model_parallel_size 4 "
        "--loss_type sapo --tau_neg 1.1 --max_epochs 2 --train_iters 9 --save_interval 100 --no_save_optim --save /out",
        {
            f"{ACTOR}.strategy": "megatron",
            f"{MODEL}.lora_rank": 0,
            f"{OPTIM}.lr": 1e-5,
            f"{ROLLOUT}.name": "vllm",
            f"{ROLLOUT}.top_k": 50,
            "data.train_batch_size": 32,
            f"{ACTOR}.ppo_mini_batch_size": 8,
            f"{MEGATRON}.expert_model_parallel_size": 4,
            f"{ACTOR}.policy_loss.loss_mode": "sapo",
            f"{ACTOR}.tau_neg": 1.1,
            "trainer.total_epochs": 2,
            "trainer.total_training_steps": None,
            "trainer.save_freq": 25,
            "trainer.default_local_dir": "/out",
        },
    ),
    "swift_megatron_4": (
        "NPROC_PER_NODE=2 megatron rlhf --model Qwen/Qwen3.5-2B --tuner_type lora --target_modules linear_qkv "
        "--steps_per_generation 2 --train_iters 9 --lr_warmup_iters 4 --recompute_granularity full",
        {f"{MODEL}.target_modules": ["q_proj", "k_proj", "v_proj"], f"{OPTIM}.lr": 1e-4, f"{OPTIM}.lr_warmup_steps": 2}
        | {"trainer.total_training_steps": 5, "data.apply_chat_template_kwargs": {"enable_thinking": False}},
    ),
    "swift_megatron_gkd": (
        "NPROC_PER_NODE=2 megatron rlhf --rlhf_type gkd --model a/b --teacher_model a/teacher --lmbda 1 "
        "--tensor_model_parallel_size 2 --attention_backend flash --train_iters 3",
        {f"{ACTOR}.strategy": "fsdp2", f"{FSDP}.reshard_after_forward": True, "data.train_batch_size": 16},
    ),
}

EASYR1_CONFIG = """
data:
  train_files: rows.jsonl
  prompt_key: problem
  rollout_batch_size: 4
  val_batch_size: -1
  format_prompt: ./own/prompt.jinja
  override_chat_template: null
algorithm: {use_kl_loss: true, kl_penalty: low_var_kl, kl_coef: 1e-2, online_filtering: false, filter_low: 0.01}
worker:
  actor:
    global_batch_size: 2
    padding_free: true
    model: {model_path: Qwen/Qwen2.5-VL-3B-Instruct, lora: {rank: 0, exclude_modules: .*visual.*}}
    optim: {strategy: adamw}
  rollout:
    n: 4
    top_p: 0.99
    val_override_config: {temperature: 0.6, n: 1}
  reward:
    reward_function: ./own/reward.py:score
    reward_function_kwargs: {scale: 2}
trainer:
  logger: [file]
  experiment_name: on_${data.prompt_key}
  save_limit: -1
  load_checkpoint_path: null
"""
_EASYR1_REWARD = """
def score(reward_inputs, scale, **others):
    return [{"overall": scale * sum(map(ord, own["response"])) % 7} for own in reward_inputs]
"""


def write_easyr1_project(folder):
    (folder / "own").mkdir()
    (folder / "own/config.yaml").write_text(EASYR1_CONFIG)
    (folder / "own/prompt.jinja").write_text("Solve:\n{{ content | trim }} Use \\boxed{}.\n")
    (folder / "own/reward.py").write_text(_EASYR1_REWARD)

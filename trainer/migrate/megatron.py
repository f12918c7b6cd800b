"""Translates the flags that slime and ms-swift's `megatron rlhf` both take from Megatron-LM."""

import math

from conf.architectures import architecture_of
from trainer.migrate.migration import ACTOR, MODEL, OPTIM, Migration, Rules

MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
_OPTIMIZER = f"{OPTIM}.override_optimizer_config"
TUNING = "recompute-* decoder-*-pipeline-num-layers optimizer-offload-fraction micro-batch-size"
RULES = Rules(
    fixed={
        "attention-dropout hidden-dropout moe-aux-loss-coeff moe-z-loss-coeff moe-router-bias-update-rate "
        "lr-warmup-init": "0",
        "adam-eps": "1e-8",
        "optimizer": "adam",
        "weight-decay-incr-style": "constant",
    },
    refused={
        "fp8* fp4* te-precision-config-file": "training computes in bf16 or fp16",
        "enable-mtp-training": "multi-token prediction is not trained",
        "moe-expert-capacity-factor moe-pad-expert-input-to-capacity moe-input-jitter-eps": "routing is never altered",
        "lr-decay-iters lr-decay-samples lr-warmup-samples lr-wsd-*": "the rate decays over the whole run",
        "start-weight-decay end-weight-decay apply-wd-to-qk-layernorm": "there is one weight decay for all parameters",
        "muon-* sgd-momentum": "the optimizer is AdamW",
    },
    dropped={
        "num-layers hidden-size ffn-hidden-size num-attention-heads group-query-attention num-query-groups kv-channels "
        "vocab-size padded-vocab-size make-vocab-size-divisible-by swiglu normalization norm-epsilon qk-layernorm "
        "add-qkv-bias disable-bias-linear rotary-* use-rotary-position-embeddings position-embedding-type rope-type "
        "use-rope-scaling max-position-embeddings original-max-position-embeddings seq-length mrope-* mscale* "
        "untie-embeddings-and-output-weights spec apply-layernorm-1p use-gated-attention attention-output-gate "
        "post-self-attn-layernorm post-mlp-layernorm multi-latent-attention q-lora-rank kv-lora-rank qk-head-dim "
        "qk-pos-emb-head-dim v-head-dim num-experts moe-ffn-hidden-size moe-layer-freq moe-shared-expert-gate "
        "moe-shared-expert-intermediate-size moe-router-topk* moe-router-score-function moe-router-pre-softmax "
        "moe-router-enable-expert-bias moe-router-num-groups moe-router-group-topk": "the model's config.json says it",
        "moe-router-load-balancing-type moe-token-drop-policy": "there is no auxiliary loss, and no token is dropped",
        "mtp-num-layers mtp-loss-scaling-factor": "layers for multi-token prediction are neither trained nor used",
        "sequence-parallel": "it is on wherever layers are split",
        "*-fusion *-fusion-impl moe-grouped-gemm moe-token-dispatcher-type moe-enable-deepep moe-router-dtype "
        "moe-shared-expert-overlap moe-layer-recompute recompute-modules transformer-impl use-flash-attn overlap-* "
        "tp-comm-overlap align-*-reduce align-param-gather batch-p2p-comm cp-comm-type use-distributed-optimizer "
        "manual-gc* empty-unused-memory-level use-cpu-initialization no-check-for-nan-in-loss-and-grad "
        "cp-partition-mode nccl-comm-warmup optimizer-cuda-graph te-rng-tracker no-persist-layer-norm ddp-bucket-size "
        "distributed-backend distributed-timeout-minutes": "it tunes kernels or communication. See docs/megatron.md",
        "main-grads-dtype main-params-dtype exp-avg-dtype exp-avg-sq-dtype": "the optimizer's state is in fp32",
        "*virtual-pipeline* num-virtual-stages-per-pipeline-rank microbatch-group-size-per-vp-stage "
        "pipeline-model-parallel-layout account-for-*-in-pipeline-split": "layers are shared out evenly among stages",
        "no-save-optim no-save-rng no-load-optim no-load-rng async-save ckpt-* dist-ckpt-* auto-detect-ckpt-format "
        "distrib-optim-fully-* "
        "use-persistent-ckpt-worker save-retain-interval": "checkpoints have LookOnce's format, and can be resumed",
        "override-opt-param-scheduler use-checkpoint-opt-param-scheduler": "the schedule is always the config's",
        "tensorboard-* log-throughput log-params-norm log-*-to-tensorboard record-memory-history memory-* profile* "
        "timing-log-* log-progress log-num-zeros-in-grad use-pytorch-profiler": "it only logs or profiles",
    },
)


def schedule(job: Migration, updates: int, *, lr: float, style: str, weight_decay: float, beta2: float) -> None:
    """Translates the optimizer and its schedule, given the tool's defaults and the optimizer updates in a step."""
    job.copy(
        {
            "lr": (f"{OPTIM}.lr", lr),
            "lr-decay-style": (f"{OPTIM}.lr_scheduler_type", style),
            "lr-warmup-fraction": (f"{OPTIM}.lr_warmup_steps_ratio", None),
            "weight-decay": (f"{OPTIM}.weight_decay", weight_decay),
            "clip-grad": (f"{OPTIM}.clip_grad", 1.0),
        }
    )
    job.choice("optimizer", {"adam": None}, "adam")
    job.overrides[f"{OPTIM}.betas"] = [job.number("adam-beta1", 0.9), job.number("adam-beta2", beta2)]
    if warmup := job.number("lr-warmup-iters", 0):
        job.overrides[f"{OPTIM}.lr_warmup_steps"] = math.ceil(warmup / updates)
    if (min_lr := job.number("min-lr", 0)) and (lr := job.number("lr", lr)):
        job.overrides[f"{OPTIM}.min_lr_ratio"] = min_lr / lr


def layout(job: Migration) -> None:
    """Translates the parallel sizes but that within an expert, and the settings of kernels and optimizer offload."""
    job.overrides["strategy"] = "megatron"
    for name in ("tensor-model", "pipeline-model", "context", "expert-model"):
        job.copy({f"{name}-parallel-size": (f"{MEGATRON}.{name.replace('-', '_')}_parallel_size", 1)})
    _fit_context_size(job)
    for name in ("recompute-method", "attention-backend"):
        job.copy({name: (f"{TRANSFORMER}.{name.replace('-', '_')}", None)})
    for name, key in (
        ("recompute-num-layers", "recompute_num_layers"),
        ("decoder-first-pipeline-num-layers", "num_layers_in_first_pipeline_stage"),
        ("decoder-last-pipeline-num-layers", "num_layers_in_last_pipeline_stage"),
    ):
        if layers := job.count(name, 0):
            job.overrides[f"{TRANSFORMER}.{key}"] = layers
    for name, key in (
        ("attention-softmax-in-fp32", f"{TRANSFORMER}.attention_softmax_in_fp32"),
        ("accumulate-allreduce-grads-in-fp32", f"{MEGATRON}.override_ddp_config.grad_reduce_in_fp32"),
        ("deterministic-mode", f"{MEGATRON}.full_determinism"),
        *(
            (name, f"{_OPTIMIZER}.{name.replace('-', '_')}")
            for name in ("optimizer-cpu-offload", "overlap-cpu-optimizer-d2h-h2d", "use-precision-aware-optimizer")
        ),
    ):
        if job.switch(name):
            job.overrides[key] = True
    if job.has("optimizer-offload-fraction"):
        job.overrides[f"{_OPTIMIZER}.optimizer_offload_fraction"] = job.number("optimizer-offload-fraction", 1)


def _fit_context_size(job: Migration) -> None:
    """Lowers the context-parallel size of a published model until it divides the heads, which it splits here."""
    model = architecture_of(job.overrides.get(f"{MODEL}.path", ""), None)
    tensor, context = (job.overrides[f"{MEGATRON}.{name}_parallel_size"] for name in ("tensor_model", "context"))
    if not (model and isinstance(tensor, int) and isinstance(context, int) and tensor > 0 and context > 0):
        return
    if (fitting := math.gcd(context, math.gcd(model.heads, model.linear_heads) // tensor)) != context:
        job.overrides[f"{MEGATRON}.context_parallel_size"] = fitting
        job.note("context-parallel-size", f"becomes {fitting}: here it splits the heads, and training is the same")

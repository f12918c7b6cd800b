"""Says what happens to each of ms-swift's flags that is not translated."""

from trainer.migrate.migration import Rules

TUNING = (
    "vllm-gpu-memory-utilization vllm-max-num-seqs dataloader-num-workers num-workers logging-steps log-interval "
    "save-total-limit run-name swanlab-exp-name wandb-exp-name"
)
COMMON = Rules(
    fixed={
        "task-type": "causal_lm",
        "use-chat-template add-non-thinking-prefix init-weights": "true",
        "tuner-backend": "peft",
        "optim": "adamw_torch adamw_torch_fused",
        "adam-epsilon": "1e-8",
        "num-beams": "1",
    },
    refused={
        "config": "write its settings as flags",
        "quant-* bnb-* hqq-axis": "quantised weights are not trained",
        "use-dora use-rslora lorap-lr-ratio lora-bias lora-ga-* modules-to-save target-parameters use-swift-lora "
        "adapters": "adapters are plain LoRA on linear layers, under --tuner_type lora",
        "freeze-parameters* trainable-parameters* lisa-*": "only whole parts are frozen, as by --freeze_vit",
        "optimizer use-galore galore-*": "the optimizer is AdamW",
        "router-aux-loss-coef label-smoothing-factor neftune-noise-alpha": "LookOnce lacks that term",
        "new-special-tokens rope-scaling model-kwargs init-strategy num-labels": "change the checkpoint itself",
        "model-revision ref-model-revision teacher-model-revision "
        "reward-model-revision": "download that revision, and name its folder",
        "resume-from-checkpoint resume-only-model": "export that checkpoint, and give it as --model",
        "custom-register-path custom-dataset-info cached-dataset cached-val-dataset interleave-prob "
        "decision-*": "rows are read from plain files. Write them to one",
        "agent-template": "the chat template writes tools and calls",
        "norm-bbox": "boxes are in the family's own coordinates",
        "group-by-length": "rows are drawn at random, or in order",
        "callbacks early-stop-interval load-best-model-at-end": "a run trains to its last step, and exports that",
    },
    dropped={
        "hub-token swanlab-token swanlab-*secret": "credentials stay in the environment",
        "dataloader-drop-last": "an epoch's last partial batch is always dropped",
        "per-device-eval-batch-size eval-accumulation-steps": "validation takes as many prompts at once as training",
        "padding-free padding-side": "rows are always packed without padding",
        "model-type ref-model-type teacher-model-type reward-model-type reward-template template-backend check-model "
        "max-model-len": "the checkpoint's own files say it",
        "use-hf download-mode": "a hub id always means the Hugging Face hub",
        "dataset-num-proc load-from-cache-file": "lengths come from image headers, and are cached",
        "lazy-tokenize streaming shuffle-buffer-size stopping-strategy dataloader-* remove-unused-columns "
        "val-dataset-shuffle": "rows are always encoded as they are needed, and keep their columns",
        "model-name model-author": "only ms-swift's self-cognition rows read it",
        "data-seed": "--seed seeds everything",
        "use-liger-kernel liger-kernel-config "
        "use-logits-to-keep": "logits exist only where there is loss, a chunk at a time",
        "*gradient-checkpointing-kwargs vit-gradient-checkpointing": "the tower is recomputed as the decoder is",
        "ddp-* local-rank device-map max-memory fsdp fsdp-config zero-hpz-partition-size deepspeed-autotp-size tf32 "
        "ds3-gather-for-generation torch-compile* torch-empty-cache-steps experts-impl vit-attn-impl lora-dtype "
        "use-cache local-repo-path "
        "enable-npu-model-patch use-ray ray-exp-name device-groups": "it tunes how ms-swift runs the model",
        "save-only-model save-safetensors safe-serialization max-shard-size save-on-each-node add-version "
        "create-checkpoint-symlink overwrite-output-dir use-flash-ckpt enable-jit-checkpoint ignore-data-skip "
        "restore-callback-states-from-checkpoint load-args "
        "load-data-args": "a checkpoint can always be resumed, and final/ has only the model",
        "do-train do-eval do-predict stream logprobs top-logprobs": "ms-swift's training does not read it",
        "push-to-hub hub-*": "nothing is uploaded",
        "logging-* log-level* disable-tqdm swanlab-* wandb-* metric metric-for-best-model greater-is-better "
        "log-on-each-node include-num-input-tokens-seen include-tokens-per-second skip-memory-metrics project "
        "trackio-* acc-strategy enable-channel-loss ignore-args-error": "it only logs",
        "eval-use-evalscope eval-dataset* eval-limit eval-generation-config extra-eval-args eval-metric "
        "eval-delay eval-do-concat-batches eval-use-gather-object *16-full-eval batch-eval-metrics include-for-metrics "
        "prediction-loss-only predict-with-generate": "validation has its own rows and metrics",
        "$VIDEO_MAX_PIXELS $VIDEO_MAX_TOKEN_NUM": "a video's frames have the limits of an image. See docs/data.md",
        "$PYTORCH_CUDA_ALLOC_CONF": "an engine that sleeps gets the allocator that it needs",
    },
)
RL = Rules(
    refused={
        "chord-*": "LookOnce lacks CHORD, which mixes an SFT loss into RL",
        "advantage-reweight rlsd-* sdar-* real-tau fipo-* enable-dft-loss": "LookOnce lacks that loss",
        "teacher-model-server teacher-adapters teacher-tag-key": "give the whole teacher's folder as --teacher_model. "
        "docs/distillation.md says how to add more teachers",
        "reward-adapters": "a reward model is read whole. Merge it into the model",
        "context-manager multi-turn-func preserve-thinking": "the earlier turns of an episode stay as they are",
        "structured-outputs-regex": "sampling is not constrained",
        "vllm-quantization": "the engine runs the actor's own weights",
        "packing": "a step has a fixed number of prompts",
    },
    dropped={
        "move-model-batches enable-flattened-weight-sync vllm-enable-lora "
        "vllm-max-lora-rank": "weights or adapters always reach the engine a bucket at a time",
        "num-infer-workers gc-collect-after-offload vllm-device": "it is obsolete",
        "vllm-server-* vllm-use-async-engine vllm-data-parallel-size": "LookOnce starts the engine itself",
        "vllm-limit-mm-per-prompt": "the rows decide it",
        "vllm-pipeline-parallel-size vllm-enable-expert-parallel": "it only changes how an engine is split",
        "vllm-disable-* vllm-mm-processor-cache-gb vllm-speculative-config": "it only tunes vLLM's speed",
        "log-entropy log-rollout-offpolicy-metrics": "those metrics are always logged",
        "teacher-deepspeed": "the teacher is always sharded",
        "teacher-kl-coef offload-teacher-model": "this job does not read it",
    },
)
MEGATRON = Rules(
    fixed={"calculate-per-token-loss": "false"},
    refused={
        "load ref-load adapter-load ref-adapter-load mcore-*": "give a Hugging Face folder as --model instead",
        "mtp-num-layers": "multi-token prediction is not trained",
        "megatron-extra-kwargs language-model-only": "it may change the model. See docs/megatron.md",
    },
    dropped={
        "load-safetensors finetune no-initialization offload-bridge bridge-backend": "Hugging Face folders always load",
        "merge-lora": "final/ has the adapter, and trainer.export merges it",
        "eval-iters": "validation takes all its rows",
        "mlp-padding-free attn-impl": "the training passes have their own kernels and packing",
    },
)
SFT = Rules(
    refused={
        "global-batch-size micro-batch-size": "it belongs to `megatron sft`, whose defaults differ. Use `swift sft`",
        "loss-type": "the loss is cross-entropy",
        "external-plugins": "a plugin may change the loss or the rows",
    },
    dropped={
        "packing packing-*": "an update has a fixed number of rows, where packing would give it more",
        "max-new-tokens temperature": "nothing is generated",
    },
)

"""Says what happens to each of slime's own flags that is not translated."""

from trainer.migrate.migration import Rules

TUNING = (
    "sglang-cuda-graph-bs sglang-mem-fraction-static sglang-max-running-requests update-weight-buffer-size "
    "*max-tokens-per-gpu wandb-group wandb-project"
)
RULES = Rules(
    fixed={
        "loss-type": "policy_loss",
        "pg-loss-type": "ppo",
        "tis-clip-low start-rollout-id": "0",
        "update-weights-interval flush-cache-interval": "1",
        "metadata-key": "metadata",
        "tool-key": "tools",
        "sglang-kv-cache-dtype sglang-dtype": "auto bf16 bfloat16",
    },
    refused={
        "custom-tis-function-path": "its code does not run here. Remove it, and see algorithm.rollout_correction",
        "custom-config-path megatron-config-path": "its file may set any flag. Write those as flags",
        "custom-loss-function-path custom-advantage-function-path custom-pg-loss-reducer-function-path "
        "custom-reward-post-process-path": "its code does not run here. See docs/algorithms.md for your own loss",
        "custom-model-provider-path custom-megatron-* custom-convert-samples-to-train-data-path data-source-path "
        "buffer-filter-path rollout-sample-*-path rollout-data-postprocess-path rollout-all-samples-process-path "
        "over-sampling-filter-path": "its code does not run here",
        "rollout-buffer-url fetch-trajectory-retry-times min-batch-collection-ratio rollout-task-type "
        "disable-rollout-global-dataset load-*-rollout-data* debug-train-only "
        "debug-rollout-only": "a run generates from its own rows, and trains on that",
        "only-train-params-name-list freeze-*": "only whole parts are frozen, by actor_rollout_ref.model.freeze",
        "disable-rewards-normalization disable-compute-advantages-and-returns": "a group's mean is always subtracted",
        "use-score-centering score-centering-top-k": "LookOnce lacks that loss",
        "mask-offpolicy-in-partial-rollout": "older tokens are trained, with importance weights",
        "reset-optimizer-states use-stateless-adam": "AdamW always keeps its moments",
        "keep-old-actor": "the old log-probs are the actor's, or the engine's",
        "ref-ckpt-step opd-teacher-ckpt-step ckpt-step critic-load": "export that checkpoint, and name its folder",
        "rollout-skip-special-tokens": "slime's rewards get the response with its special tokens",
        "sglang-quantization force-fp8-ue8m0-scale megatron-deepgemm-*": "the engine runs the actor's own weights",
        "sglang-json-model-override-args": "change the model's config.json instead",
    },
    dropped={
        "wandb-key sglang-api-key": "credentials stay in the environment; export WANDB_API_KEY",
        "wandb-mode wandb-team wandb-dir": "export WANDB_MODE, WANDB_ENTITY or WANDB_DIR instead",
        "disable-wandb-random-suffix": "a run's name never gets a suffix",
        "wandb-always-use-train-step wandb-run-id tb-* log-multi-turn log-passrate log-reward-category log-interval "
        "log-correct-samples custom-*-log-function-path get-mismatch-metrics use-rollout-entropy "
        "check-weight-update-equal ci-*": "it only logs or checks",
        "save-debug-* dump-details": "set trainer.rollout_data_dir to keep the responses",
        "save-hf critic-save": "the run folder has all checkpoints, and final/ is a Hugging Face folder",
        "eval-config": "it only concerns validation. Name the sets in data.val_files",
        "eval-function-path eval-*-key eval-max-prompt-len eval-max-context-len "
        "eval-min-new-tokens": "validation reads and scores its rows as training does",
        "balance-data balance-by-flops": "ranks are always balanced",
        "group-rm": "a reward that takes `samples` is given whole groups",
        "megatron-to-hf-mode model-name no-initialization": "Hugging Face folders always load directly",
        "seed": "--rollout-seed seeds everything",
        "bf16": "accelerators compute in bf16 by default",
        "opsm-delta": "--use-opsm is off",
        "value-clip critic-lr num-critic-only-steps": "only --advantage-estimator ppo has a critic",
        "critic-num-nodes critic-num-gpus-per-node": "the critic has the actor's devices, unless critic.nnodes is set",
        "loss-mask-type": "only sampled tokens are trained",
        "train-env-vars http-proxy": "export the variables that the job needs",
        "offload offload-* no-offload-* release-train train-memory-margin-bytes disable-weights-backuper "
        "num-gpus-per-node": "a colocated engine and the actor take turns on the devices",
        "log-probs-chunk-size recompute-loss-function": "logits always exist a chunk at a time",
        "qkv-format data-pad-size-multiplier allgather-cp qwen-gdn-backend true-on-policy-mode fsdp-cpu-backend "
        "routing-replay-prefetch-microbatches": "the training passes have their own kernels and packing",
        "update-weight-* custom-update-weight-post-write-path": "whole weights reach the engine a bucket at a time",
        "buffer-sort-by-staleness": "carried groups train oldest first",
        "rollout-data-transport rollout-data-dir rollout-storage-* rollout-queue-* rollout-io-concurrency "
        "rollout-session-id rollout-health-check-* rollout-cleanup-timeout rollout-external* use-fault-tolerance "
        "use-distributed-post use-slime-router router-* sglang-router-* sglang-server-concurrency prefill-num-servers "
        "sglang-*-parser sglang-log-* sglang-enable-metrics sglang-*-timeout sglang-disaggregation-* "
        "sglang-*-log-interval sglang-enable-cache-report sglang-enable-memory-saver sglang-enable-weights-cpu-backup "
        "sglang-skip-server-warmup sglang-max-queued-requests "
        "sglang-trust-remote-code": "LookOnce starts and watches the engines itself",
        "sglang-speculative-* sglang-enable-draft-weights-cpu-backup": "speculative decoding changes only the speed",
        "sglang-dp-size sglang-ep-size sglang-data-parallel-size sglang-expert-parallel-size sglang-enable-dp-* "
        "sglang-pp-size sglang-pipeline-parallel-size "
        "sglang-enable-ep-moe sglang-moe-* sglang-*deepep*": "it only changes how an engine is split",
        "sglang-cuda-graph-max-bs* sglang-chunked-prefill-size sglang-max-prefill-tokens sglang-max-total-tokens "
        "sglang-page-size sglang-mamba-* sglang-disable-radix-cache sglang-disable-custom-all-reduce sglang-schedule-* "
        "sglang-disable-overlap-schedule sglang-*-backend sglang-enable-torch-compile sglang-rl-on-policy-target "
        "sglang-*piecewise-cuda-graph* sglang-disable-cuda-graph-padding sglang-enable-mixed-chunk sglang-hicache-* "
        "sglang-enable-hierarchical-cache sglang-enable-nccl-nvls sglang-enable-symm-mem sglang-enable-p2p-check "
        "sglang-enable-two-batch-overlap sglang-mm-enable-dp-encoder sglang-tokenizer-worker-num "
        "sglang-enable-fp32-lm-head": "it tunes SGLang. Set it under actor_rollout_ref.rollout.engine_kwargs.sglang",
    },
)

# Keys and defaults are in schema.py. Later entries win; trainer/cli/compose.py
# applies each group that the user typed once more, after the recipe. So each
# choice of a group sets every key that tells its choices apart.
defaults:
  - schema
  - _self_
  - model: qwen3vl_2b
  - device: auto
  - _layout: null # From layouts.yaml, once the device and the strategy are known.
  - strategy: null
  - rollout: null
  - data: geo3k
  - reward: auto
  - algorithm: grpo
  - rollout_correction: none
  - recipe: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# As in verl, a validation temperature is enough to make validation sample.
actor_rollout_ref:
  rollout:
    val_kwargs:
      do_sample: ${is_typed:actor_rollout_ref.rollout.val_kwargs.temperature}

# The run folder is trainer.default_local_dir; Hydra leaves no files of its own.
hydra:
  output_subdir: null
  run:
    dir: .

"""The keys under `trainer` and `global_profiler`."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.layout_schema import DTYPES
from conf.setting import section, setting


@dataclass
class WandbConfig(Section):
    host: str | None = setting(
        None, "URL of your own W&B server. Defaults to `WANDB_BASE_URL`, and without that to the public server."
    )
    group: str | None = setting(None, "The W&B group that the run belongs to.")


@dataclass
class ProfilerConfig(Section):
    steps: list[int] | None = setting(
        None, "Steps to profile. Each rank writes its trace to the run folder.", at_least=1
    )
    tool: str | None = setting(
        "torch",
        "No effect: traces always come from PyTorch's profiler.",
        choices=("torch", "npu", "nsys", "torch_memory"),
    )


@dataclass
class ColocateAsyncConfig(Section):
    num_warmup_batches: int = setting(1, "How many batches are generated ahead of the one that trains.", at_least=1)


@dataclass
class SeparateAsyncConfig(Section):
    num_warmup_batches: int | None = setting(
        None,
        "How many batches are generated ahead. If set, the engine is interrupted for new weights. With null, it is "
        "one, and the trainer waits for it.",
        at_least=1,
    )
    parameter_sync_step: int | None = setting(
        None,
        "No effect: weights are sent once a step. If set, it must be the number of mini-batches in a step.",
        at_least=1,
    )


@dataclass
class OffPolicyConfig(Section):
    max_off_policy_threshold: int | None = setting(
        None,
        "The most steps that a group may span, from the weights that began it to its update, both included. With "
        "null, groups train oldest first, and none is dropped.",
        at_least=1,
    )
    max_off_policy_strategy: str = setting(
        "drop",
        "`drop` discards a group that is over the threshold, and `wait` finishes one that has reached it. If the "
        "batch is then full, that group trains later.",
        choices=("drop", "wait"),
    )


@dataclass
class TrainerModeConfig(Section):
    trainer_mode: str = setting(
        "sync",
        "With `separate_async`, an engine on its own resource pool generates the next batch while the current batch "
        "trains. With `colocate_async`, it generates ahead on the actor's devices, and is interrupted for each update.",
        choices=("sync", "colocate_async", "separate_async"),
    )
    colocate_async: ColocateAsyncConfig = section(ColocateAsyncConfig)
    separate_async: SeparateAsyncConfig = section(SeparateAsyncConfig)
    sampler: OffPolicyConfig = section(OffPolicyConfig)

    @property
    def batches_ahead(self) -> int:
        """How many batches an engine that gets interrupted runs ahead, or 0 if it never is."""
        if self.trainer_mode == "colocate_async":
            return self.colocate_async.num_warmup_batches
        return (self.trainer_mode == "separate_async" and self.separate_async.num_warmup_batches) or 0


@dataclass
class TrainerConfig(Section):
    device: str = setting(
        "cpu", "The kind of device to train on. The `device` group sets it.", choices=("cpu", "cuda", "npu")
    )
    executor: str = setting(
        "ray",
        "Where the workers run: in Ray actors, or with `inline` in the driver's process.",
        choices=("ray", "inline"),
    )
    nnodes: int = setting(1, "Number of training nodes.", at_least=1)
    n_gpus_per_node: int | None = setting(
        None,
        "Training ranks per node. Defaults to 1 on CPU or with `executor=inline`, and otherwise to the number of "
        "accelerators found.",
        at_least=1,
    )
    device_memory_gb: float | None = setting(
        None,
        "Memory of one device in GiB, for the plan's estimate and choices. Defaults to the detected size, and "
        "without one to 80 for a GPU and 64 for an NPU.",
        above=0,
    )
    device_peak_tflops: float | None = setting(
        None,
        "Peak TFLOP/s of one device in the compute dtype, for MFU. By default it is looked up by the device's name, "
        "if that is known.",
        above=0,
    )
    v1: TrainerModeConfig = section(TrainerModeConfig)
    seed: int = setting(1, "Seed for the order of the rows and for sampling responses.", at_least=0)
    total_epochs: int = setting(30, "Passes over the training rows, counted at one batch per step.", at_least=1)
    total_training_steps: int | None = setting(
        None, "Total number of steps. If set, it overrides `total_epochs`.", at_least=1
    )
    cold_start: str | None = setting(
        None,
        "An SFT recipe, by name or file, that runs first if the folder `actor_rollout_ref.model.path` does not exist. "
        "That path must end in `final`, and its parent is SFT's run folder.",
    )
    critic_warmup: int = setting(
        0, "The first step that updates the actor. Earlier steps train only the critic.", at_least=0
    )
    skip_unneeded_work: bool = setting(
        True, "Skip forward and backward passes that cannot change the weights. Turn it off to compare."
    )
    max_nonfinite_steps: int = setting(
        3, "End the run after this many steps in a row skip an update because of non-finite values.", at_least=1
    )
    phase_timeout_s: float | None = setting(
        600.0,
        "End the run after this many seconds without progress. Null turns the timeout off, as for a debugger.",
        above=0,
    )
    startup_timeout_s: float | None = setting(
        None,
        "End the run after this many seconds without progress while workers start and load. Defaults to three times "
        "`phase_timeout_s`, and at least 600.",
        above=0,
    )
    max_restarts: int = setting(
        0, "How many times the run restarts from its last checkpoint after a worker fails.", at_least=0
    )
    val_before_train: bool = setting(True, "Validate before the first step, as step 0.")
    val_only: bool = setting(False, "Validate the starting model, and train nothing.")
    val_shuffled_images: bool = setting(
        False, "Validate a second time with the images shuffled among the rows, to show whether the model uses them."
    )
    test_freq: int = setting(
        -1,
        "Steps between validations. The last step is validated too. With 0 or less it is the only one, and only "
        "under `val_before_train`.",
    )
    logger: list[str] = setting(
        ["console"],
        "Where metrics are logged, besides `metrics.jsonl`, which `file` stands for.",
        choices=("console", "wandb", "swanlab", "tensorboard", "file"),
    )
    log_freq: int = setting(
        1, "Steps between sending training metrics to the trackers. The last step's are sent too.", at_least=1
    )
    log_train_generations: int = setting(
        0, "Number of training samples sent to the trackers at each logged step.", at_least=0
    )
    log_val_generations: int = setting(0, "Number of samples sent to the trackers from each validation.", at_least=0)
    wandb: WandbConfig = section(WandbConfig)
    project_name: str = setting(
        "lookonce", "The project's name in the trackers. It is also part of the default run folder's path."
    )
    experiment_name: str = setting(
        "default", "The run's name in the trackers. It is also part of the default run folder's path."
    )
    default_local_dir: str = setting(
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
        "The run folder, which holds the run's config, metrics and checkpoints.",
        is_path=True,
    )
    save_freq: int = setting(
        -1, "Steps between checkpoints. The last step is saved too. 0 or less turns checkpoints off."
    )
    max_actor_ckpt_to_keep: int | None = setting(
        None, "Number of most recent checkpoints to keep. Null keeps all.", at_least=1
    )
    max_critic_ckpt_to_keep: int | None = setting(
        None,
        "Number of most recent critic checkpoints to keep. A checkpoint holds both models, so this matters only if it "
        "is larger than `max_actor_ckpt_to_keep`.",
        at_least=1,
    )
    resume_mode: str = setting(
        "auto",
        "How to resume: `auto` uses the run folder's newest checkpoint, `resume_path` uses `resume_from_path`, and "
        "`disable` starts afresh.",
        choices=("auto", "disable", "resume_path"),
    )
    resume_from_path: str | None = setting(
        None,
        "The checkpoint to resume from with `resume_mode=resume_path`. `auto` uses it too, while the run folder has "
        "no checkpoint.",
        is_path=True,
    )
    export_dtype: str = setting(
        "fp32", "The dtype of the weights that are exported to `final/`.", choices=tuple(DTYPES)
    )
    rollout_data_dir: str | None = setting(None, "Write each step's responses to this folder.", is_path=True)
    validation_data_dir: str | None = setting(None, "Write validation responses to this folder.", is_path=True)

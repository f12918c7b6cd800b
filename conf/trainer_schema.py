"""The keys under `trainer` and `global_profiler`."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.layout_schema import DTYPES
from conf.setting import section, setting


@dataclass
class WandbConfig(Section):
    host: str | None = setting(None, "The URL of your own W&B server. Null: `WANDB_BASE_URL`, else the public one.")
    group: str | None = setting(None, "The group that the run joins in W&B.")


@dataclass
class ProfilerConfig(Section):
    steps: list[int] | None = setting(None, "Steps of which each rank writes a trace to the run folder.", at_least=1)
    tool: str = setting("torch", "No effect: traces always come from PyTorch's profiler.", choices=("torch",))


@dataclass
class ModeConfig(Section):
    trainer_mode: str = setting(
        "sync",
        "`separate_async`: an engine with a pool of its own generates the next batch while this one trains.",
        choices=("sync", "separate_async"),
    )


@dataclass
class TrainerConfig(Section):
    device: str = setting("cpu", "Set by the `device` group.", choices=("cpu", "cuda", "npu"))
    executor: str = setting("ray", "`inline` runs the workers in the driver's process.", choices=("ray", "inline"))
    nnodes: int = setting(1, "Nodes that train.", at_least=1)
    n_gpus_per_node: int | None = setting(
        None, "Training ranks per node. Null: 1 on CPU or inline, else the accelerators found.", at_least=1
    )
    device_memory_gb: float | None = setting(
        None, "GiB of one device, for the plan. Null: as detected, else 80 for a GPU and 64 for an NPU.", above=0
    )
    device_peak_tflops: float | None = setting(
        None, "TFLOP/s of one device in the compute type, for MFU. Null: by its name, if that is known.", above=0
    )
    v1: ModeConfig = section(ModeConfig)
    seed: int = setting(1, "Seeds the order of rows and every sampled token.", at_least=0)
    total_epochs: int = setting(30, "Passes over the rows, counted at one batch a step.", at_least=1)
    total_training_steps: int | None = setting(None, "Steps in all; wins over the epochs.", at_least=1)
    critic_warmup: int = setting(0, "The first step that updates the actor.", at_least=0)
    skip_unneeded_work: bool = setting(True, "Leave out passes that cannot change the weights. Off: to compare.")
    max_nonfinite_steps: int = setting(3, "End the run after so many steps in a row skip an update.", at_least=1)
    phase_timeout_s: float | None = setting(
        600.0, "End the run after so long without progress. Null: never, as under a debugger.", above=0
    )
    startup_timeout_s: float | None = setting(
        None, "The same, while workers start and load. Null: three times that, and at least 600.", above=0
    )
    max_restarts: int = setting(0, "Go on from the last checkpoint after so many failures of workers.", at_least=0)
    val_before_train: bool = setting(True, "Validate before the first step, as step 0.")
    val_only: bool = setting(False, "Validate the starting model, and train nothing.")
    val_shuffled_images: bool = setting(False, "Validate again with the pictures shuffled among rows: is it looking?")
    test_freq: int = setting(-1, "Validate every so many steps and after the last; off when not positive.")
    logger: list[str] = setting(
        ["console"],
        "Where metrics go, besides `metrics.jsonl`.",
        choices=("console", "wandb", "swanlab", "tensorboard"),
    )
    log_freq: int = setting(1, "Send trackers the training metrics every so many steps and after the last.", at_least=1)
    log_train_generations: int = setting(0, "Training samples that trackers get at each logged step.", at_least=0)
    log_val_generations: int = setting(0, "Samples that trackers get from each validation.", at_least=0)
    wandb: WandbConfig = section(WandbConfig)
    project_name: str = setting("lookonce", "Names the default run folder, and the trackers' project.")
    experiment_name: str = setting("default", "Names the default run folder, and the trackers' run.")
    default_local_dir: str = setting(
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run folder.", is_path=True
    )
    save_freq: int = setting(-1, "Save a checkpoint every so many steps and after the last; off when not positive.")
    max_actor_ckpt_to_keep: int | None = setting(None, "Keep only so many of the newest. Null: all.", at_least=1)
    max_critic_ckpt_to_keep: int | None = setting(
        None, "A checkpoint holds both models, so this counts only where it is the larger of the two.", at_least=1
    )
    resume_mode: str = setting(
        "auto", "`auto` goes on from the run folder's newest checkpoint.", choices=("auto", "disable", "resume_path")
    )
    resume_from_path: str | None = setting(
        None, "The checkpoint for `resume_path`; also for `auto`, while the run folder has none.", is_path=True
    )
    export_dtype: str = setting("fp32", "The type of the weights in `final/`.", choices=tuple(DTYPES))
    rollout_data_dir: str | None = setting(None, "Write each step's responses to this folder.", is_path=True)
    validation_data_dir: str | None = setting(None, "Write validation responses to this folder.", is_path=True)

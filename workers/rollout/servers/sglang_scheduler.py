"""The code that runs in each of SGLang's scheduler processes, which hold the model."""

import base64
import pickle
import traceback
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.runtime_context import get_parallel

from workers.liveness import progress
from workers.liveness.heartbeat import start_child_heartbeat
from workers.models.engine_inputs import EngineQuirks
from workers.pixels import Normalization
from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.loading import load_bucket


def run_scheduler(*arguments: Any, **keywords: Any) -> None:
    """Runs SGLang's scheduler with a heartbeat, progress reports, and `run_call` as a further method.

    A request stops only at its own stop tokens, where SGLang would add the model's.
    """
    run_batch = Scheduler.run_batch

    def run_batch_with_progress(*arguments: Any, **keywords: Any) -> Any:
        progress.tick()
        return run_batch(*arguments, **keywords)

    check_stop = Req._check_token_based_finish

    def check_own_stop_tokens(request: Any, new_tokens: list[int]) -> bool:
        stop_tokens = request.sampling_params.stop_token_ids or ()
        return any(token in stop_tokens for token in new_tokens) and check_stop(request, new_tokens)

    start_child_heartbeat("scheduler")
    Req._check_token_based_finish = check_own_stop_tokens
    Scheduler.run_batch = run_batch_with_progress
    setattr(Scheduler, run_call.__name__, run_call)
    run_scheduler_process(*arguments, **keywords)


def run_call(scheduler: Any, call: str) -> None:
    """Runs a pickled call in this tensor-parallel rank's scheduler.

    If the call fails on any rank, all ranks raise, since SGLang reports only the first rank's result.
    """
    function, arguments = pickle.loads(base64.b64decode(call))
    problem = None
    problems: list[Any] = [None] * get_parallel().tp_size
    try:
        function(scheduler, *arguments)
    except Exception:
        problem = traceback.format_exc()
    dist.all_gather_object(problems, problem, get_parallel().tp_group.cpu_group)
    if any(problems):
        raise RuntimeError(next(filter(None, problems)))


def prepare(scheduler: Any, quirks: EngineQuirks) -> None:
    """Adjusts the model runner once it has started."""
    runner = scheduler.tp_worker.model_runner
    if getattr(runner, "lora_manager", None):
        runner.lora_manager.load_config = LoadConfig()  # Otherwise it would load a dummy adapter too.
    for name, value in quirks.decoder_attributes.items():
        setattr(runner.model.model, name, value)


def load_weights(scheduler: Any, buckets: list[IpcBucket], quirks: EngineQuirks) -> None:
    model = scheduler.tp_worker.model_runner.model
    load_bucket(model, buckets[get_parallel().tp_rank], next(model.parameters()).device, quirks)


def normalize_on_device(scheduler: Any, normalization: Normalization | None, quirks: EngineQuirks) -> None:
    """Makes the vision tower normalise its input, or stop doing so if `normalization` is None.

    The tower gets the bytes cast to its own dtype, which represents every integer up to 256 exactly.
    """

    def normalized(tower: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (normalization.apply(inputs[0], tower.dtype), *inputs[1:]) if normalization else None

    if hook := getattr(scheduler, "normalization_hook", None):
        hook.remove()
    tower = scheduler.tp_worker.model_runner.model.get_submodule(quirks.tower_path)
    scheduler.normalization_hook = tower.register_forward_pre_hook(normalized)


def clear_image_cache(scheduler: Any) -> None:
    """Clears the cached image embeddings, which `flush_cache` leaves."""
    mm_schedule.embedding_cache.clear()


def seed_generator(scheduler: Any, seed: int) -> None:
    torch.manual_seed(seed)

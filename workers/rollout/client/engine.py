"""The engine client, which drives vLLM or SGLang in a child process of the rank."""

import functools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from conf.paths import create_once
from conf.rollout_schema import RolloutConfig
from workers.batch import GenerationOutput, Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.device import HARDWARE
from workers.models.loading.safetensors_reader import ADAPTER_FILE, ADAPTER_PREFIX
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.rollout.client.feeder import RequestFeeder
from workers.rollout.client.model_folder import model_folder
from workers.rollout.client.process import EngineProcess, engine_environment
from workers.rollout.client.replica import Replica
from workers.rollout.client.requests import message_for
from workers.rollout.engine import Engine, SamplingParams, Shapes
from workers.rollout.requests import GroupRequest, RequestResult
from workers.rollout.servers.ipc_bucket import BucketWriter
from workers.rollout.servers.messages import Adapter, ServerConfig
from workers.rollout.stop_strings import StopStrings
from workers.specs.model import ModelSpec


@dataclass(frozen=True)
class EngineJob:
    """The engine's settings that the driver derives from the model, the data and the layout."""

    shapes: Shapes
    adapter: Adapter | None
    stop_tokens: list[int]
    pixel_limits: tuple[int | None, int | None]
    has_videos: bool
    has_sized_images: bool
    reports_experts: bool
    longest_prompt: int
    max_model_len: int
    max_running: int  # The number of responses that a replica runs at once.
    sleep_level: int  # At 0, the engine never sleeps.
    ranks_per_node: int
    stop_strings: StopStrings | None = None


class EngineClient(Engine):
    """An `Engine` that starts vLLM or SGLang, sends it weights and requests, and makes it sleep and wake.

    All ranks of a replica make the same calls. Only the first rank's results count.
    """

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, config: RolloutConfig, job: EngineJob) -> None:
        super().__init__(worker_process, spec, job.shapes)
        self.job = job
        capabilities, pretrained = EXTERNAL_ENGINES[config.name], spec.builder().pretrained
        capabilities.check_installed(config.python, self.device.kind)
        self.name, self.family = config.name, pretrained.family
        self.replica = Replica(self.rank, config.replica_size, job.ranks_per_node)
        self._takes_calls = capabilities.one_process_per_rank or self.replica.is_first
        self.feeder = RequestFeeder(
            self._call,
            functools.partial(
                message_for,
                family=self.family,
                engine=self.name,
                model_stops=job.stop_tokens,
                stop_strings=job.stop_strings,
            ),
            self.replica if capabilities.one_process_per_rank else None,
            job.max_running,
            # With a seed per response, vllm-ascend would launch one kernel per response at every token.
            shares_one_stream=capabilities.ignores_seeds or self.device.kind == "npu",
            stop_strings=job.stop_strings,
        )
        self._writer = BucketWriter()
        self._asleep: set[str] = set()  # It may hold "weights" and "cache".
        self._is_loading = False
        self._adapter: dict[str, Tensor] = {}
        self._adapter_folder: Path | None = None
        self.process: EngineProcess | None = None
        if capabilities.one_process_per_rank or self.replica.is_first_on_node:
            context = spec.config.override_config.max_position_embeddings
            folder = model_folder(pretrained, job.pixel_limits, job.stop_tokens[0], context)
            environment = engine_environment(
                capabilities,
                worker_process.address,
                self.replica.replica_rank.rendezvous_url,
                sleeps=bool(job.sleep_level),
            )
            if variable := HARDWARE[self.device.kind].visible_variable:
                environment[variable] = ",".join(self.replica.devices_here)
            self.process = EngineProcess(capabilities, config.python, environment)
            try:
                self.process.call("start", self._server_config(folder, spec, config), self.replica.replica_rank)
            except BaseException:
                self.process.close()
                raise
        self.pid = self.process.pid if self.process else os.getpid()
        self.rank.acquire_device(self)

    def wake_up(self) -> None:
        super().wake_up()
        self._wake("weights")
        if self._is_loading:
            self._wait_for_load()
            self._call("finish_loading", self._write_adapter())
            self._is_loading = False
        self._wake("cache")

    def submit(self, groups: list[GroupRequest]) -> None:
        if self._takes_calls:
            self.feeder.submit(groups)

    def step(self) -> list[RequestResult]:
        return self.feeder.step()

    def abort(self, ids: Collection[int]) -> list[RequestResult]:
        results = super().abort(ids)
        return results if self.replica.is_first else []

    def _abort(self, ids: Collection[int]) -> list[RequestResult]:
        return self.feeder.abort(ids)

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        outputs = super().generate(prompts, sampling) if self._takes_calls else []
        return outputs if self.replica.is_first else []

    def advance(self, groups: list[GroupRequest], more_to_come: bool) -> list[RequestResult]:
        results = super().advance(groups, more_to_come) if self._takes_calls else []
        return results if self.replica.is_first else []

    def release_device(self) -> None:
        if not self.job.sleep_level or self._asleep:
            return
        self._check_idle("sleep")
        self._call("sleep")
        self.replica.gather(None)  # No rank goes on before its device is free.
        self._asleep = {"weights", "cache"}
        if self.job.sleep_level == 2:
            self._missing = set(self.shapes)

    def close(self) -> None:
        super().close()
        self._writer.release()
        self._remove_adapter()
        if self.process:
            self.process.close()

    def _load(self, bucket: dict[str, Tensor]) -> None:
        """Starts loading a bucket, and returns, so that the next one is gathered meanwhile."""
        self._check_idle("load weights")
        self._wake("weights")
        if not self._is_loading:
            self._call("begin_loading")
            self._is_loading = True
        weights = {name: tensor for name, tensor in bucket.items() if ".lora_" not in name}
        if self.replica.is_first_on_node:
            for name in bucket.keys() - weights.keys():
                self._adapter[ADAPTER_PREFIX + name] = bucket[name].to("cpu", copy=True)
        if weights:
            self._wait_for_load()
            buckets = self.replica.gather(self._writer.pack(weights))
            if self.process and self._takes_calls:
                self.process.send("load", buckets)

    def _wait_for_load(self) -> None:
        """Waits until the engine has loaded the last bucket, and frees that, so that no device holds three."""
        if self.process:
            self.process.receive()
        self.replica.gather(None)  # One rank's call may have had every rank's bucket loaded.
        self._writer.release()

    def _check_idle(self, action: str) -> None:
        if not self.feeder.is_idle:
            raise RuntimeError(f"The engine cannot {action} while it has requests. Wait for them, or abort them.")

    def _wake(self, part: str) -> None:
        """Wakes the "weights" or the "cache", if that part is asleep.

        The KV cache is woken only after the weight buckets are freed, so that the two never take memory at once.
        """
        if part in self._asleep:
            self.device.release_memory()
            self.replica.gather(None)
            self._call(f"wake_{part}")
            self._asleep.remove(part)

    def _write_adapter(self) -> str | None:
        """Writes the LoRA adapter as a PEFT folder, and returns its path, or None if there is no adapter.

        The path is the same on each of the replica's nodes, which may or may not share a disk.
        """
        if not (adapter := self.job.adapter):
            return None

        def fill(folder: Path) -> None:
            save_file(self._adapter, folder / ADAPTER_FILE)
            (folder / "adapter_config.json").write_text(json.dumps(adapter.peft_config), encoding="utf-8")

        self._remove_adapter()
        name = f"lookonce-adapter-{self.rank.worker_process.session_id}{uuid.uuid4().hex}"
        self._adapter_folder = self.replica.gather(Path(tempfile.gettempdir(), name))[0]
        if self.replica.is_first_on_node:
            create_once(self._adapter_folder, fill)
        self.replica.gather(None)
        return str(self._adapter_folder)

    def _remove_adapter(self) -> None:
        if self._adapter_folder:
            shutil.rmtree(self._adapter_folder, ignore_errors=True)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the engine's server. It does nothing on a rank that takes no calls."""
        return self.process.call(method, *arguments) if self.process and self._takes_calls else None

    def _server_config(self, folder: Path, spec: ModelSpec, config: RolloutConfig) -> ServerConfig:
        decoder, quirks = self.family.decoder, self.family.engine_quirks(self.name)
        assert quirks, "The job's checks refuse a model that the engine lacks."
        return ServerConfig(
            folder=str(folder),
            quirks=quirks,
            routing_shape=(decoder.layers, decoder.experts.per_token if decoder.experts else 0),
            device=self.device.kind,
            dtype=str(self.device.compute_dtype).removeprefix("torch."),
            seed=spec.seed,
            sleep_level=self.job.sleep_level,
            adapter=self.job.adapter,
            reads_images=self.family.reads_images,
            has_bidirectional_images=decoder.has_bidirectional_images,
            has_videos=self.job.has_videos,
            has_sized_images=self.job.has_sized_images,
            reports_experts=self.job.reports_experts,
            longest_prompt=self.job.longest_prompt,
            max_model_len=self.job.max_model_len,
            attention_groups=config.attention_groups,
            expert_parallel_size=config.expert_parallel_size,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            enable_chunked_prefill=config.enable_chunked_prefill,
            enable_prefix_caching=config.enable_prefix_caching,
            enforce_eager=config.enforce_eager,
            cudagraph_capture_sizes=config.cudagraph_capture_sizes,
            engine_kwargs=getattr(config.engine_kwargs, config.name),
        )

"""The engine client, which drives vLLM or SGLang in a child process of the rank."""

import json
import os
import shutil
import tempfile
import uuid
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
from workers.rollout.client.model_folder import model_folder
from workers.rollout.client.process import EngineProcess, engine_environment
from workers.rollout.client.replica import Replica
from workers.rollout.client.requests import request_for, responses_from
from workers.rollout.engine import Engine, SamplingParams, Shapes
from workers.rollout.servers.ipc_bucket import BucketWriter, IpcBucket
from workers.rollout.servers.messages import Adapter, SamplingOptions, ServerConfig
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
    sleep_level: int  # At 0, the engine never sleeps.
    ranks_per_node: int


class EngineClient(Engine):
    """An `Engine` that starts vLLM or SGLang, sends it weights and requests, and makes it sleep and wake."""

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, config: RolloutConfig, job: EngineJob) -> None:
        super().__init__(worker_process, spec, job.shapes)
        self.job = job
        capabilities, pretrained = EXTERNAL_ENGINES[config.name], spec.builder().pretrained
        capabilities.check_installed(config.python, self.device.kind)
        self.name, self.family = config.name, pretrained.family
        self.replica = Replica(self.rank, config.tensor_model_parallel_size, job.ranks_per_node)
        self._takes_calls = capabilities.one_process_per_rank or self.replica.is_first
        # With a seed per response, vllm-ascend would launch one kernel per response at every token.
        self.shares_one_stream = self.device.kind == "npu"
        self._writer = BucketWriter()
        self._asleep: set[str] = set()  # It may hold "weights" and "cache".
        self._is_loading = False
        self._adapter: dict[str, Tensor] = {}
        self._adapter_folder: Path | None = None
        self.process: EngineProcess | None = None
        if capabilities.one_process_per_rank or self.replica.is_first_on_node:
            folder = model_folder(pretrained, job.pixel_limits, job.stop_tokens[0])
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
            self._writer.release()
            self._call("finish_loading", self._write_adapter())
            self._is_loading = False
        self._wake("cache")

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        pixels = self._write_pixels(prompts)
        if not (prompts and self._takes_calls):
            return []
        stops = [] if sampling.ignore_eos else self.job.stop_tokens
        options = SamplingOptions(
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.repetition_penalty,
            stops,
            self.shares_one_stream,
        )
        requests = [request_for(prompt, sampling, self.family, self.name) for prompt in prompts]
        completions = self._call("generate", requests, options, pixels)
        self._writer.release()  # The replica's processes run in lockstep, so by now each has mapped the pixels.
        outputs = [responses_from(group, prompt, stops) for group, prompt in zip(completions, prompts, strict=True)]
        return outputs if self.replica.is_first else []

    def release_device(self) -> None:
        if not self.job.sleep_level or self._asleep:
            return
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

    def _write_pixels(self, prompts: list[Prompt]) -> IpcBucket | None:
        """Writes the prompts' pixels to shared memory, and returns the bucket on this rank's node.

        One rank on each of the replica's nodes does so, for all the engine's processes there.
        """
        bucket = None
        if self.replica.is_first_on_node and self._takes_calls:
            images = {image.key: image for prompt in prompts for image in prompt.images}
            bucket = self._writer.pack_bytes({key: image.pixels.get() for key, image in images.items()})
        replica_rank = self.replica.replica_rank
        return self.replica.gather(bucket)[replica_rank.index - replica_rank.index % replica_rank.per_node]

    def _load(self, bucket: dict[str, Tensor]) -> None:
        self._wake("weights")
        if not self._is_loading:
            self._call("begin_loading")
            self._is_loading = True
        weights = {name: tensor for name, tensor in bucket.items() if ".lora_" not in name}
        if self.replica.is_first_on_node:
            for name in bucket.keys() - weights.keys():
                self._adapter[ADAPTER_PREFIX + name] = bucket[name].to("cpu", copy=True)
        if weights:
            self._call("load", self.replica.gather(self._writer.pack(weights)))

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
            has_videos=self.job.has_videos,
            has_sized_images=self.job.has_sized_images,
            reports_experts=self.job.reports_experts,
            longest_prompt=self.job.longest_prompt,
            max_model_len=self.job.max_model_len,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            enable_chunked_prefill=config.enable_chunked_prefill,
            enable_prefix_caching=config.enable_prefix_caching,
            enforce_eager=config.enforce_eager,
            cudagraph_capture_sizes=config.cudagraph_capture_sizes,
            engine_kwargs=getattr(config.engine_kwargs, config.name),
        )

"""The native engine: Transformers' own modules, with a KV cache that knows about groups."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from conf.schema import RolloutConfig
from workers.batch import Group, Prompt, Response
from workers.cluster.group import Local, Shared
from workers.cluster.host import Host
from workers.models.packing import DecoderInput, pack
from workers.models.policy import Policy
from workers.models.source import named_weights
from workers.rank import ModelSpec, Rank
from workers.rollout.engine import Sampling
from workers.rollout.kv_cache import DecodeLayout, PrefillLayout, PromptCache
from workers.rollout.sampler import Sampler
from workers.training.micro_batches import MicroBatchLimit, micro_batches


class NativeEngine:
    """Each rank holds a whole model. It reads no file of weights: all come from the actor."""

    def __init__(self, host: Host, spec: ModelSpec, config: RolloutConfig, end_of_turn: int | None) -> None:
        """Responses end at the tokenizer's `end_of_turn` and at the checkpoint's own stop tokens."""
        self.host, self.rank = host, Rank.of(host)
        self.config = config
        self.device = spec.device.kind
        source = spec.source()
        self.policy = Policy(source, self.rank.features, spec.device, config.temperature)
        self.weights = named_weights(self.policy.model)
        self.shapes = {name: weight.shape for name, weight in self.weights.items()}
        for weight in self.weights.values():
            torch.utils.swap_tensors(weight, nn.Parameter(self._nothing(), requires_grad=False))
        self.policy.to(self.device)
        stops = [token for token in (end_of_turn, *source.checkpoint.stop_tokens) if token is not None]
        self.stop_tokens = torch.tensor(stops, dtype=torch.long, device=self.device)

    def missing_weights(self) -> list[str]:
        return [name for name, weight in self.weights.items() if not weight.numel()]

    def load_weights(self, bucket: Shared[dict[str, Tensor]]) -> None:
        self.rank.take_turn(self)
        for name, tensor in bucket.get().items():
            if self.shapes.get(name) != tensor.shape:
                raise ValueError(f"The engine has no place for {name} of shape {list(tensor.shape)}.")
            # Not copied, so an actor that holds the tensor whole and in this type shares its memory.
            self.weights[name].data = tensor.to(self.device, self.policy.device.compute_dtype)

    def pull_weights(self, names: list[str]) -> None:
        """From the actor in this process. All ranks call it together."""
        self.rank.take_turn(self)
        self.load_weights(Local(self.host.workers["actor"].backend.gather(names)))

    def rest(self) -> None:
        if self.config.free_cache_engine:
            for weight in self.weights.values():
                weight.data = self._nothing()

    @torch.no_grad()
    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[tuple[Response, ...]]:
        if missing := self.missing_weights():
            raise RuntimeError(f"The engine was not sent {len(missing)} of its tensors, such as {missing[0]}.")
        self.rank.take_turn(self)
        at_once = max(1, self.config.max_num_seqs // sampling.n)
        responses = []
        for start in range(0, len(prompts), at_once):
            responses += self._generate_together(prompts[start : start + at_once], sampling)
        return [tuple(responses[start : start + sampling.n]) for start in range(0, len(responses), sampling.n)]

    def _nothing(self) -> Tensor:
        return torch.empty(0, device=self.device, dtype=self.policy.device.compute_dtype)

    def _generate_together(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Response]:
        device = self.device
        requests = [(prompt, sample) for prompt in prompts for sample in range(sampling.n)]
        group_size = sampling.n if self.policy.config.share_prefix else 1
        hidden, cache = self._prefill([prompt for prompt, _ in requests[::group_size]])
        layout = DecodeLayout(cache, group_size)
        sampler = Sampler(requests, sampling, device)
        head = self.policy.model.get_output_embeddings()
        starts = torch.tensor([prompt.next_position for prompt, _ in requests], device=device)
        axes = len(prompts[0].positions)

        tokens = torch.zeros(len(requests), sampling.max_tokens, dtype=torch.long, device=device)
        log_probs = torch.zeros(tokens.shape, device=device)
        lengths = torch.full((len(requests),), sampling.max_tokens, device=device)
        running = torch.arange(len(requests), device=device)
        logits = head(hidden).repeat_interleave(group_size, dim=0)
        for position in range(sampling.max_tokens):
            tokens[running, position], log_probs[running, position] = sampler.sample(logits, running, position)
            stopped = torch.isin(tokens[running, position], self.stop_tokens)
            if not sampling.ignore_eos and stopped.any():
                lengths[running[stopped]] = position + 1
                running = running[~stopped]
                layout.keep(~stopped)
            if not len(running) or position + 1 == sampling.max_tokens:
                break
            layout.advance()
            step = DecoderInput(
                token_ids=tokens[running, position],
                positions=(starts[running] + position).expand(axes, -1),
                image_slots=torch.zeros_like(running, dtype=torch.bool),
                images=(),
            )
            logits = head(self.policy.hidden_states(step, layout))
        unfinished = set(running.tolist())
        return [
            Response(ids[:length], scores[:length], loss_mask=[True] * length, truncated=index in unfinished)
            for index, (ids, scores, length) in enumerate(
                zip(tokens.tolist(), log_probs.tolist(), lengths.tolist(), strict=True)
            )
        ]

    def _prefill(self, prompts: Sequence[Prompt]) -> tuple[Tensor, PromptCache]:
        """Each prompt's last hidden state, [prompts, hidden], and all its keys and values."""
        cache, last_states = PromptCache(), []
        limit = MicroBatchLimit(responses=None, tokens=self.config.max_num_batched_tokens)
        for batch in micro_batches([Group(prompt, ()) for prompt in prompts], limit, share_prefix=True):
            row, lengths = pack(batch, self.device), [len(group.prompt) for group in batch]
            hidden = self.policy.hidden_states(row.inputs, PrefillLayout(row.layout, lengths, cache))
            last_states.append(hidden[torch.tensor(lengths).cumsum(0) - 1])
        return torch.cat(last_states), cache

"""The native engine: Transformers' own modules, with a KV cache that knows about groups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from conf.rollout_schema import RolloutConfig
from workers.batch import Generated, Group, Prompt, Response
from workers.cluster.host import Host
from workers.models.attention import AttentionLayout
from workers.models.packing import DecoderInput, pack
from workers.models.policy import Policy
from workers.models.routing import RoutedLayout, Routing
from workers.models.source import named_weights
from workers.rank import ModelSpec, Rank
from workers.rollout.engine import Engine, Sampling
from workers.rollout.kv_cache import DecodeLayout, PrefillLayout, PromptCache
from workers.rollout.sampler import Sampler
from workers.training.micro_batches import MicroBatchLimit, micro_batches


class NativeEngine(Engine):
    """Each rank holds a whole model."""

    def __init__(
        self, host: Host, spec: ModelSpec, config: RolloutConfig, stop_tokens: list[int], reports_experts: bool
    ) -> None:
        self.reports_experts = reports_experts
        self.config = config
        self.policy = Policy(spec.source(), Rank.of(host).features, spec.device, config.temperature)
        self.weights = named_weights(self.policy.model)
        super().__init__(host, spec, {name: tuple(weight.shape) for name, weight in self.weights.items()})
        for weight in self.weights.values():
            torch.utils.swap_tensors(weight, nn.Parameter(self._nothing(), requires_grad=False))
        self.policy.to(self.device.kind)
        self.stop_tokens = torch.tensor(stop_tokens, dtype=torch.long, device=self.device.kind)

    def rest(self) -> None:
        if self.config.free_cache_engine:
            self._missing = set(self.shapes)
            for weight in self.weights.values():
                weight.data = self._nothing()

    @torch.no_grad()
    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Generated]:
        at_once = max(1, self.config.max_num_seqs // sampling.n)
        starts = range(0, len(prompts), at_once)
        return [own for start in starts for own in self._generate_together(prompts[start : start + at_once], sampling)]

    def _load(self, bucket: dict[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            # Not copied, so an actor that holds the tensor whole and in this type shares its memory.
            self.weights[name].data = tensor.to(self.device.kind, self.device.compute_dtype)

    def _nothing(self) -> Tensor:
        return torch.empty(0, device=self.device.kind, dtype=self.device.compute_dtype)

    def _generate_together(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Generated]:
        device = self.device.kind
        requests = [(prompt, sample) for prompt in prompts for sample in range(sampling.n)]
        group_size = sampling.n if self.policy.config.share_prefix else 1
        hidden, cache, prompt_experts = self._prefill([prompt for prompt, _ in requests[::group_size]])
        layout = DecodeLayout(cache, group_size)
        sampler = Sampler(requests, sampling, device)
        head = self.policy.model.get_output_embeddings()
        starts = torch.tensor([prompt.next_position for prompt, _ in requests], device=device)
        axes = len(prompts[0].positions)

        tokens = torch.zeros(len(requests), sampling.max_tokens, dtype=torch.long, device=device)
        log_probs = torch.zeros(tokens.shape, device=device)
        lengths = torch.tensor([sampling.tokens_after(prompt) for prompt, _ in requests], device=device)
        stops = self.stop_tokens[:0] if sampling.ignore_eos else self.stop_tokens
        running = torch.arange(len(requests), device=device)
        experts = None
        if self.reports_experts:  # [responses, max tokens, layers, experts a token]
            experts = prompt_experts[0].new_zeros((*tokens.shape, *prompt_experts[0].shape[1:]))
        logits = head(hidden).repeat_interleave(group_size, dim=0)
        for position in range(sampling.max_tokens):
            tokens[running, position], log_probs[running, position] = sampler.sample(logits, running, position)
            ended = (tokens[running, position, None] == stops).any(dim=1) | (lengths[running] == position + 1)
            if ended.any():
                lengths[running[ended]] = position + 1
                running = running[~ended]
                if not len(running):
                    break
                layout.keep(~ended)
            layout.advance()
            step = DecoderInput(
                token_ids=tokens[running, position],
                positions=(starts[running] + position).expand(axes, -1),
                image_slots=torch.zeros_like(running, dtype=torch.bool),
                images=(),
            )
            hidden, chosen = self._decode(step, layout)
            logits = head(hidden)
            if experts is not None:
                experts[running, position] = chosen
        stop_set = set(stops.tolist())
        responses = [
            Response.sampled(ids[:length], scores[:length], stop_set, _kept(experts, (number, slice(length - 1))))
            for number, (ids, scores, length) in enumerate(
                zip(tokens.tolist(), log_probs.tolist(), lengths.tolist(), strict=True)
            )
        ]
        return [
            Generated(tuple(responses[first : first + sampling.n]), _kept(prompt_experts[first // group_size]))
            for first in range(0, len(responses), sampling.n)
        ]

    def _prefill(self, prompts: Sequence[Prompt]) -> tuple[Tensor, PromptCache, list[Any]]:
        """Each prompt's last hidden state, [prompts, hidden], all its keys and values, and its experts or None."""
        cache, last_states = PromptCache(), []
        experts: list[Any] = []
        limit = MicroBatchLimit(responses=None, tokens=self.config.max_num_batched_tokens)
        for batch in micro_batches([Group(prompt, ()) for prompt in prompts], limit, share_prefix=True):
            row, lengths = pack(batch, self.device.kind), [len(group.prompt) for group in batch]
            hidden, chosen = self._decode(row.inputs, PrefillLayout(row.layout, lengths, cache))
            last_states.append(hidden[torch.tensor(lengths).cumsum(0) - 1])
            experts += chosen.split(lengths) if self.reports_experts else [None] * len(batch)
        return torch.cat(last_states), cache, experts

    def _decode(self, inputs: DecoderInput, layout: AttentionLayout) -> tuple[Tensor, Any]:
        """Hidden states, and the experts that the tokens went to or None."""
        if not self.reports_experts:
            return self.policy.hidden_states(inputs, layout), None
        routing = Routing(given=None)
        hidden = self.policy.hidden_states(inputs, RoutedLayout(layout, routing))
        return hidden, routing.stacked(self.policy.model.config.text_config.num_hidden_layers)


def _kept(experts: Tensor | None, part: Any = slice(None)) -> Tensor | None:
    """Copied: a view would be sent with all of the memory behind it."""
    return None if experts is None else experts[part].to("cpu", copy=True)

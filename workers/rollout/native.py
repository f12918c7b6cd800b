"""The native engine. It runs the colocated actor's own weights, so there is nothing to synchronise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conf.schema import RolloutConfig
from workers.batch import Group, Prompt, Response
from workers.cluster.host import Host
from workers.device import Device
from workers.models.packing import DecoderInput, pack
from workers.models.policy import Policy
from workers.rollout.engine import Sampling
from workers.rollout.kv_cache import DecodeLayout, PrefillLayout, PromptCache
from workers.rollout.sampler import Sampler
from workers.training.micro_batches import MicroBatchLimit, micro_batches


class NativeEngine:
    def __init__(self, host: Host, config: RolloutConfig, device: Device, end_of_turn: int | None) -> None:
        """Responses end at the tokenizer's `end_of_turn` and at the checkpoint's own stop tokens."""
        self.policy: Policy = host.workers["actor"].policy
        self.config = config
        self.device = device
        declared = self.policy.model.generation_config.eos_token_id
        stops = [end_of_turn, *(declared if isinstance(declared, list) else [declared])]
        self.stop_tokens = torch.tensor([token for token in stops if token is not None], device=self.policy.device)

    @torch.no_grad()
    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[tuple[Response, ...]]:
        self.policy.features.enter_step(sampling.step)
        at_once = max(1, self.config.max_num_seqs // sampling.n)
        responses = []
        with self.device.autocast():
            for start in range(0, len(prompts), at_once):
                responses += self._generate_together(prompts[start : start + at_once], sampling)
        return [tuple(responses[start : start + sampling.n]) for start in range(0, len(responses), sampling.n)]

    def _generate_together(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Response]:
        device = self.policy.device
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
            row = pack(batch, self.policy.device)
            hidden = self.policy.hidden_states(row.inputs, PrefillLayout(row.layout, cache))
            last_states.append(hidden[torch.tensor([len(group.prompt) for group in batch]).cumsum(0) - 1])
        return torch.cat(last_states), cache

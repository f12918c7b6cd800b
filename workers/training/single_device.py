"""The training backend for a model that fits on one device."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from conf.schema import OptimConfig
from workers.batch import Group, Objective, TokenScores
from workers.device import Device
from workers.models.packing import pack
from workers.models.policy import Policy
from workers.training.backend import PassResult
from workers.training.micro_batches import MicroBatchLimit, micro_batches


class SingleDeviceBackend:
    def __init__(self, policy: Policy, device: Device, temperature: float, optim: OptimConfig | None) -> None:
        """Without `optim` the model only scores."""
        self.policy = policy
        self.device = device
        self.temperature = temperature
        if optim is not None:
            self.clip_norm = optim.clip_grad
            self.trained = [weight for weight in policy.parameters() if weight.requires_grad]
            betas = (optim.betas[0], optim.betas[1])
            self.optimizer = torch.optim.AdamW(self.trained, betas=betas, weight_decay=optim.weight_decay, fused=True)

    def run_pass(self, groups: Sequence[Group], limit: MicroBatchLimit, objective: Objective | None) -> PassResult:
        training = objective is not None
        results, tokens, done = [], 0, 0
        metrics: dict[str, float] = defaultdict(float)
        self.policy.train(training)
        for batch in micro_batches(groups, limit, self.policy.config.share_prefix):
            row = pack(batch, self.policy.device)
            with torch.set_grad_enabled(training), self.device.autocast():
                scores = self.policy(row, self.temperature)
            if objective is not None:
                loss, shares = objective(range(done, done + len(row.in_response)), scores)
                # It has no gradient when only the vision side trains and these rows have no image.
                if loss.requires_grad:
                    loss.backward()
                for name, share in shares.items():
                    metrics[name] += share.item()
            results.append(TokenScores(scores.log_probs.detach().cpu(), scores.entropy.detach().cpu()))
            tokens += len(row.inputs.token_ids)
            done += len(row.in_response)
        self.policy.eval()
        return PassResult(results, dict(metrics), tokens)

    def apply_gradients(self, learning_rate: float) -> float:
        for weight in self.trained:
            # AdamW passes over None, which would make decay and momentum depend on which rows came.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, self.clip_norm)
        if norm.isfinite():
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def save(self, folder: Path) -> None:
        self.policy.model.save_pretrained(folder)

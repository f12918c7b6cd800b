"""The oracle for distillation: both models' whole logits from plain Transformers, and the formulas in float64."""

from dataclasses import dataclass

import torch
from torch.distributions import Categorical, kl_divergence

from tests.support import formulas
from tests.support.episodes import EpisodeOracle
from tests.support.oracle import Oracle, load_model

LOSS = "distillation.distillation_loss"


def taught_by(folder, **loss):
    settings = {"distillation.enabled": True, "distillation.teacher_models.teacher_model.model_path": folder}
    return settings | {f"{LOSS}.{key}": value for key, value in loss.items()}


@dataclass
class Loss:
    """Has the names of the keys under `distillation_loss`."""

    loss_mode: str = "k3"
    topk: int = 32
    jsd_beta: float = 0.5
    use_task_rewards: bool = True
    distillation_loss_coef: float = 1.0
    use_policy_gradient: bool = False
    policy_loss_mode: str = "vanilla"
    clip_ratio_low: float = 0.2
    clip_ratio_high: float = 0.2
    loss_max_clamp: float | None = None
    log_prob_min_clamp: float | None = None


def jsd(student, teacher, beta):
    student, teacher = Categorical(logits=student), Categorical(logits=teacher)
    if beta in (0, 1):
        return kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)
    mixture = Categorical(probs=beta * teacher.probs + (1 - beta) * student.probs)
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def token_loss(loss, student, teacher, token):
    """`student` and `teacher` are log-probs over each one's vocabulary."""
    top = teacher[: len(student)].argsort(descending=True)[: loss.topk]
    if loss.loss_mode == "jsd":
        return jsd(student, teacher[: len(student)], loss.jsd_beta)
    if loss.loss_mode == "jsd_topk":
        return jsd(student[top], teacher[top], loss.jsd_beta)
    if loss.loss_mode == "forward_kl_topk":
        floor = loss.log_prob_min_clamp or -torch.inf
        student, teacher = student[top].clamp(min=floor), teacher[top].clamp(min=floor)
        return max((teacher.exp() * (teacher - student)).sum(), 0)
    return formulas.kl(student[token], teacher[token], loss.loss_mode)


class DistillationOracle(Oracle):
    def taught_by(self, folders, loss, temperature=1.0, advantage_coef=None):
        """`folders` has the teacher of each row."""
        self.teachers = [load_model(folder, torch.float32) for folder in folders]
        self.loss, self.teacher_temperature, self.advantage_coef = loss, temperature, advantage_coef
        self.seen = []  # For each token of each update: its loss before the clamp, and both models' log-probs.
        return self

    def update_actor(self, samples):
        settings, loss, tokens = self.settings, self.loss, sum(len(sample["mask"]) for sample in samples)
        clips = {"clip_low": loss.clip_ratio_low, "clip_high": loss.clip_ratio_high}
        own_settings = formulas.Settings(loss=loss.policy_loss_mode, aggregation=settings.aggregation, **clips)

        def loss_of(sample):
            row, ids = sample["row"], sample["response_ids"]
            student = (self.logits(row, ids).double() / settings.temperature).log_softmax(1)
            with torch.no_grad():
                teacher = (self.logits(row, ids, self.teachers[row]).double() / self.teacher_temperature).log_softmax(1)
            log_probs, entropy = student[range(len(ids)), list(ids)], Categorical(logits=student).entropy()

            def rl_loss(settings, **changes):
                return formulas.response_loss(settings, sample | changes, log_probs, entropy, tokens, len(samples))

            if self.advantage_coef is not None:
                gaps = torch.tensor(sample["old"]) - teacher[range(len(ids)), list(ids)]
                advantages = torch.tensor(sample["advantages"]) * loss.use_task_rewards - self.advantage_coef * gaps
                return rl_loss(settings, advantages=advantages.tolist()), log_probs
            terms = [token_loss(loss, *own) for own in zip(student, teacher, ids, strict=True)]
            self.seen += zip(map(formulas.stop_gradient, terms), student.detach(), teacher, strict=True)
            if bound := loss.loss_max_clamp:
                terms = [formulas.clamp(term, -bound, bound) for term in terms]
            if loss.use_policy_gradient:
                total = rl_loss(own_settings, advantages=[-formulas.stop_gradient(term) for term in terms])
            else:
                kept = (own for own in zip(terms, sample["weights"], sample["mask"], strict=True) if own[2])
                total = formulas.aggregate(settings, [term * weight for term, weight, _ in kept], tokens, len(samples))
            if loss.use_task_rewards:
                total = rl_loss(settings) + loss.distillation_loss_coef * total
            return total, log_probs

        return self.actor.update(samples, loss_of)


class EpisodeDistillationOracle(DistillationOracle, EpisodeOracle):
    pass

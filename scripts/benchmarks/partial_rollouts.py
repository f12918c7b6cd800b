"""Measures the tokens trained a second with and without partial rollouts, when a few responses are very long."""

import math
import tempfile
from pathlib import Path

import torch
import transformers

from scripts.benchmarks.workloads import MODEL, Workload, lookonce_command, metrics_of, write_data
from workers.models.tiny import write_random_checkpoint

WORKLOAD = Workload(image_side=128, n=4, response_length=1024, frozen_tower=True)
PROMPTS, BUDGET = 8, 128
WARM_UP, STEPS = WORKLOAD.response_length // BUDGET, 16  # After the warm-up, as many groups end as begin.
SHARE_BY_MEAN_LENGTH = {16: 0.75, 64: 0.18, 512: 0.07}
_FIRST_WORD, _WORDS = 1000, 1000  # Each kind of response has its own range of token ids.


@torch.no_grad()
def write_long_tailed_model(folder: Path) -> None:
    """Writes a model of the usual cost whose first token picks a mean length, by which each later one may end.

    Its layers add nothing, so a token's logits depend only on the token before it.
    """
    write_random_checkpoint(folder, "tiny_qwen3vl", MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    for name, weight in model.model.language_model.layers.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.zero_()
    embedding, stop = (
        model.get_input_embeddings().weight,
        transformers.AutoTokenizer.from_pretrained(folder).eos_token_id,
    )
    logits = torch.full((len(embedding), 1 + len(SHARE_BY_MEAN_LENGTH)), -30.0)  # [next token, kind of this token]
    kinds = torch.zeros(len(embedding), dtype=torch.long)
    for kind, (length, share) in enumerate(SHARE_BY_MEAN_LENGTH.items(), 1):
        words = slice(_FIRST_WORD * kind, _FIRST_WORD * kind + _WORDS)
        kinds[words] = kind
        logits[words, 0], logits[words, kind] = math.log(share / _WORDS), math.log((1 - 1 / length) / _WORDS)
        logits[stop, kind] = -math.log(length)
    embedding.copy_(torch.eye(MODEL.hidden)[kinds])
    # The final norm scales a unit vector to the root of its width.
    head = torch.nn.functional.pad(logits / math.sqrt(MODEL.hidden), (0, MODEL.hidden - logits.shape[1]))
    model.lm_head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(head), False
    model.save_pretrained(folder)


def measure(model: Path, data: Path, budget: int | None) -> float:
    """Runs a job, prints what it trained after the warm-up, and returns the response tokens a second."""
    with tempfile.TemporaryDirectory() as out:
        command = lookonce_command(model, data, Path(out), WORKLOAD, WARM_UP + STEPS)
        command += [f"data.train_batch_size={PROMPTS}", "rollout_correction=token_is"]
        command += ["actor_rollout_ref.rollout.ignore_eos=false", "actor_rollout_ref.actor.use_kl_loss=false"]
        # With a bonus, even a group whose scores tie is trained on.
        command += ["actor_rollout_ref.actor.entropy_coeff=1e-6", "actor_rollout_ref.actor.optim.lr=1e-9"]
        steps = metrics_of([*command, f"actor_rollout_ref.rollout.partial_tokens={budget or 'null'}"], Path(out))
    steps = steps[WARM_UP:]
    responses = [step.get("training/off_policy/trained_groups", PROMPTS) * WORKLOAD.n for step in steps]
    tokens = sum(count * step.get("response_length/mean", 0) for count, step in zip(responses, steps, strict=True))
    seconds, generating = (sum(step[f"timing_s/{phase}"] for step in steps) for phase in ("step", "gen"))
    print(
        f"partial_tokens={budget}: {sum(responses):.0f} responses of {tokens / sum(responses):.0f} tokens on average "
        f"in {seconds:.1f} s, of which {generating:.1f} s generating: {tokens / seconds:.0f} tokens a second",
        flush=True,
    )
    return tokens / seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "rows.parquet")
        write_long_tailed_model(model)
        write_data(data, WORKLOAD, (WARM_UP + STEPS) * PROMPTS)
        whole, partial = (measure(model, data, budget) for budget in (None, BUDGET))
    print(f"Partial rollouts train {partial / whole:.2f} times as many.")


if __name__ == "__main__":
    main()

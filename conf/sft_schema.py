"""The keys under `algorithm.sft`. docs/sft.md describes supervised fine-tuning."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.setting import setting


@dataclass
class SFTConfig(Section):
    enable: bool = setting(False, "Train on the rows' own assistant turns, instead of by RL. `algorithm=sft` sets it.")
    turns: str = setting(
        "all",
        "The assistant turns that carry loss, unless a message says otherwise: all, or those after the last user turn.",
        choices=("all", "last_round"),
    )
    ignore_empty_think: bool = setting(False, "Put no loss on a `<think>` block that holds only white space.")
    use_dft_loss: bool = setting(False, "Multiply each token's loss by its probability, taken as a constant (DFT).")
    shuffle_block_size: int = setting(
        1, "Consecutive rows that shuffling keeps together, so that those with one prompt can share it.", at_least=1
    )

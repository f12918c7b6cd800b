"""Throughput and model FLOPs utilisation (MFU), from a step's counts and timings."""

import re

import torch

from conf.trainer_schema import TrainerConfig
from trainer.roles.worker_groups import Roles

# Dense 16-bit TFLOP/s, by a pattern of the device's name. The first match wins.
PEAK_TFLOPS = {
    r"H[18]00 PCIe": 756,
    r"H[128]00 NVL": 835,
    r"H[128]00": 989,
    r"H20": 148,
    r"B200": 2250,
    r"A[18]00": 312,
    r"L40S": 362,
}
_PHASES_OVER_ALL_TOKENS = ("ref", "values", "adv", "update_critic", "update_actor")


def known_peak(device_name: str, dtype: torch.dtype) -> float | None:
    """Returns a device's peak TFLOP/s, or None for an unknown device or a dtype that is not of 16 bits."""
    matches = (peak for pattern, peak in PEAK_TFLOPS.items() if re.search(rf"\b{pattern}\b", device_name))
    return next(matches, None) if dtype.itemsize == 2 else None


class Throughput:
    """Derives tokens per second, time per token and MFU from a step's metrics."""

    def __init__(self, trainer: TrainerConfig, roles: Roles) -> None:
        self.devices = sum(map(len, roles.pools.values()))
        # An asynchronous step's timer shows only the wait for generation.
        self.times_generation = trainer.v1.trainer_mode != "separate_async"
        self.peaks = {}  # The total FLOP/s of each role's devices, if all of them are known.
        for role, group in roles.trained.items():
            dtype = group.spec.device.compute_dtype
            peaks = [trainer.device_peak_tflops or known_peak(name, dtype) for name in roles.describe_devices(role)]
            if all(peaks):
                self.peaks[role] = 1e12 * sum(filter(None, peaks))

    def metrics(self, record: dict[str, float]) -> dict[str, float]:
        """Returns the derived metrics, or none if the record is of a validation alone or of a step without a batch."""
        if not (tokens := record.get("perf/total_num_tokens")):
            return {}
        rates = {"perf/throughput": tokens / record["timing_s/step"] / self.devices}
        counted = {phase: tokens for phase in _PHASES_OVER_ALL_TOKENS if f"timing_s/{phase}" in record}
        if self.times_generation and "timing_s/gen" in record:
            response, prompt = record["response_length/mean"], record["prompt_length/mean"]
            counted["gen"] = tokens * response / (prompt + response)
        for phase, count in counted.items():
            rates[f"timing_per_token_ms/{phase}"] = 1000 * record[f"timing_s/{phase}"] / count
        for role, peak in self.peaks.items():
            if f"perf/flops/{role}" in record:
                rates[f"perf/mfu/{role}"] = record[f"perf/flops/{role}"] / record[f"timing_s/update_{role}"] / peak
        return rates

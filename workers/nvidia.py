"""Finds an NVIDIA GPU that PyTorch does not see, and the reason."""

import re
import shutil
import subprocess
from pathlib import Path

import torch

# The oldest driver that runs a program built for each major version of CUDA.
_OLDEST_DRIVER = {"12": 525, "13": 580}
_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
_ANSWER_WITHIN_S = 60


def unusable_gpu() -> str | None:
    """Returns a message that names the GPU, why PyTorch cannot use it, and the fix; None if there is no GPU.

    Call it only on a machine where PyTorch counts no GPU.
    """
    has_device_file = any(Path("/dev").glob("nvidia[0-9]*"))
    if not shutil.which(_QUERY[0]):
        return _explain("an NVIDIA GPU", None) if has_device_file else None
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_ANSWER_WITHIN_S, check=False)
    except subprocess.TimeoutExpired:
        return f"NVIDIA's driver hangs: nvidia-smi gave no answer in {_ANSWER_WITHIN_S} s. Restart the machine."
    first_line = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    if not answer.returncode:
        version = re.search(r"\b(\d{3})\.\d[\d.]*", answer.stdout)
        return _explain(f"its GPU ({first_line.partition(',')[0]})", version) if first_line else None
    # Login nodes often have nvidia-smi and no GPU.
    is_broken = has_device_file or "NVML" in first_line
    return f"NVIDIA's driver does not work; nvidia-smi says: {first_line} Repair the driver." if is_broken else None


def _explain(gpu: str, driver: re.Match[str] | None) -> str:
    """Returns why PyTorch cannot use a GPU that exists. `driver` is the match of the driver's version, if known."""
    headline, cuda = f"PyTorch {torch.__version__} cannot use {gpu}", torch.version.cuda
    if not cuda:
        return f"{headline}: it was built without CUDA. Install a CUDA build of PyTorch."
    if driver and int(driver[1]) < (oldest := _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)):
        return (
            f"{headline}: it was built for CUDA {cuda}, which needs driver {oldest} or later, and the driver is "
            f"{driver[0]}. Update the driver."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        headline += f" ({str(error).strip().splitlines()[0]})"
    return f"{headline}. Check the driver, CUDA_VISIBLE_DEVICES, and that a container was started with --gpus."

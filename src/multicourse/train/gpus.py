"""The GPUs that a run can be estimated for. Imports nothing heavy, so `--help` is quick."""

from typing import NamedTuple


class Gpu(NamedTuple):
    teraflops: int  # NVIDIA's peak for dense matrix multiplication in `precision`
    gigabytes: int
    precision: str = "bf16"


GPUS = {
    "h200": Gpu(989, 141),
    "h100": Gpu(989, 80),
    "h100-pcie": Gpu(756, 80),
    "a100": Gpu(312, 80),
    "a100-40gb": Gpu(312, 40),
    "l40s": Gpu(362, 48),
    "a10": Gpu(125, 24),
    "v100": Gpu(125, 32, "fp16"),
}


def gpu_called(device_name: str) -> Gpu | None:
    """By the name that its driver gives, such as `NVIDIA H100 80GB HBM3`."""
    words = set(device_name.lower().replace("-", " ").split())
    keys = [key for key in GPUS if set(key.split("-")) <= words]
    return GPUS[max(keys, key=len)] if keys and "nvl" not in words else None  # the NVL cards are slower


def known_gpu(name: str) -> str:
    if (key := "-".join(name.lower().replace("_", " ").split())) not in GPUS:
        raise ValueError(f"choose from {', '.join(GPUS)}")
    return key

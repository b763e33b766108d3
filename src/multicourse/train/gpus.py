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
    "l4": Gpu(121, 24),
    "a10": Gpu(125, 24),
    "v100": Gpu(125, 32, "fp16"),
    "t4": Gpu(65, 16, "fp16"),
    "rtx-4090": Gpu(165, 24),  # these two with sums in fp32, as training has them
    "rtx-3090": Gpu(71, 24),
}


def known_gpu(name: str) -> str:
    if (key := "-".join(name.lower().replace("_", " ").split())) not in GPUS:
        raise ValueError(f"choose from {', '.join(GPUS)}")
    return key

"""Until job.py imports this from augmenter.py."""

from multicourse.finetune.augment.augmenter import OnTheFlyAugmenter as Varying

__all__ = ["Varying"]

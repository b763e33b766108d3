"""Import these from their own modules."""

from multicourse.finetune.kinds.classification import Classification
from multicourse.finetune.kinds.regression import Regression

__all__ = ["Classification", "Regression"]

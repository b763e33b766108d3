"""Finding the detection heads that came with an encoder."""

from pathlib import Path

from transformers import AutoModelForPreTraining

from multicourse.courses.rtd import ReplacedTokenDetection
from multicourse.models.loading import HEADS_RECORD, load_config, load_model, locate
from multicourse.pretrain.model.heads import DetectionHeads


def trained_heads(location: str) -> DetectionHeads | None:
    """Ours, or the one head of an ELECTRA discriminator."""
    folder = Path(locate(location))
    if (folder / HEADS_RECORD).is_file():
        return DetectionHeads.load(folder)
    config = load_config(location)
    if config.model_type != "electra" or config.hidden_act != "gelu":
        return None
    model, missing = load_model(AutoModelForPreTraining, location)
    if missing:
        return None
    course = ReplacedTokenDetection
    heads = DetectionHeads({course.name: course.finding}, config.hidden_size, shared=False)
    heads.head_for(course.name).load_state_dict(model.discriminator_predictions.state_dict())
    return heads

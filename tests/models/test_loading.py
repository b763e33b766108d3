from transformers import AutoModel

from multicourse.models.loading import load_model
from tests.finetune.toys import write_encoder


def test_no_layer_is_swapped_for_code_from_the_hub(tmp_path, monkeypatch):
    swapped, folder = [], write_encoder(tmp_path / "encoder")
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: swapped.append(model))
    load_model(AutoModel, str(folder))
    assert not swapped
    AutoModel.from_pretrained(folder, use_kernels=True)
    assert swapped

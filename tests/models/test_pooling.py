import json

import pytest

from multicourse import InputError
from multicourse.models.pooling import Pooling
from tests.support import hub_model, tree


@pytest.fixture
def model(tmp_path):
    """A folder laid out as LaBSE's is: the first token, a projection, and normalisation."""
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in parts.items()]
    files = {
        "config.json": {},
        "model.safetensors": "the encoder",
        "modules.json": modules,
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": 4},
        "2_Dense/model.safetensors": "the projection",
    }
    for name, content in files.items():
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text(json.dumps(content))
    return tmp_path / "model"


def test_all_but_the_encoder_is_copied(model, tmp_path):
    pooling = Pooling.read(str(model))
    (copy := tmp_path / "copy").mkdir()
    pooling.write(copy)
    assert tree(copy) == {
        name: text for name, text in tree(model).items() if name not in ("config.json", "model.safetensors")
    }
    assert pooling.modes == ["cls"]
    (model / "modules.json").unlink()
    assert Pooling.read(str(model)) is None


@pytest.mark.parametrize(
    "listing", ["{", "[1]", '[{"path": "../elsewhere", "type": "Dense"}]', '[{"path": "lost", "type": "Pooling"}]']
)
def test_a_damaged_list_of_modules_is_refused(model, listing):
    (model / "modules.json").write_text(listing)
    with pytest.raises(InputError, match="damaged or missing"):
        Pooling.read(str(model))


def test_our_own_pooling_is_written_as_a_public_models_is():
    theirs, ours = Pooling.read(hub_model("sentence-transformers/all-MiniLM-L6-v2")), Pooling.mean(384, 256)
    assert (theirs.modes, theirs.limit) == (["mean"], 256)
    for name, content in ours.files.items():
        found, expected = json.loads(content), json.loads(theirs.files[name])
        assert found == expected or found == {key: value for key, value in expected.items() if value}

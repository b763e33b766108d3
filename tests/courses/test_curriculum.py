import re
import sys

import pytest

from multicourse import InputError, PretrainSettings, pretrain_encoder
from multicourse.courses.curriculum import AUXILIARY_LOSSES, Curriculum
from multicourse.courses.settings import AUXILIARY_NAMES
from multicourse.courses.std import SwappedTokenDetection
from tests.support import ROOT, logged, small


class Namesake(SwappedTokenDetection):
    name, generator_loss = "rep", "clm"


def weights(**settings):
    return Curriculum.from_settings(PretrainSettings(**{"recipe": "paper"} | settings)).weights


def test_all_five_courses_give_nine_losses():
    generator, discriminator = ["mlm", "slm", "re-mlm", "re-slm"], ["rtd", "std", "itd", "re-rtd", "re-std"]
    assert weights() == dict.fromkeys(generator, 1) | dict.fromkeys(discriminator, 50)


def test_each_loss_has_its_own_weight_and_switch():
    chosen = weights(courses="RTD, re-rtd", loss_weights="re-rtd=5,mlm=2", skip_losses="re-mlm")
    assert chosen == {"mlm": 2, "rtd": 50, "re-rtd": 5}


def test_the_order_of_the_list_does_not_matter():
    assert list(weights(courses="itd,re-rtd,rtd")) == list(weights(courses="rtd,itd,re-rtd"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"courses": "rtd,re-std"}, "re-std needs std as well. Choose from rtd, std, itd"),
        ({"courses": "rdt"}, "no course rdt. Did you mean rtd?"),
        ({"courses": "itd,re-itd"}, "no course re-itd"),
        ({"courses": ","}, "--courses is empty"),
        ({"courses": "nowhere:Course"}, "No module named 'nowhere'"),
        ({"courses": "pathlib:Path"}, "subclass of multicourse.Course"),
        ({"courses": "rtd,multicourse.courses.rtd:ReplacedTokenDetection"}, "two losses are called rtd"),
        ({"courses": f"rep,{__name__}:Namesake"}, "two losses are called rep"),
        ({"courses": f"clm,{__name__}:Namesake"}, "two losses are called clm"),
        ({"courses": "rtd", "loss_weights": "slm=1"}, "no loss slm, only mlm, rtd"),
        ({"loss_weights": "rtd"}, "name=value"),
        ({"loss_weights": "rtd=-1"}, "greater than or equal to 0"),
        ({"courses": "clm"}, "clm needs rtd or std"),
        ({"courses": "itd,clm"}, "clm needs rtd or std"),
        ({"courses": "mlm,clm"}, "clm needs rtd or std"),
        ({"courses": "rep"}, "rep needs rtd, std or itd"),
        ({"courses": "mlm,rep"}, "rep needs rtd, std or itd"),
        ({"courses": "mlm,rtd"}, "goes with no other course"),
        ({"courses": "itd", "skip_losses": "itd"}, "no loss to train on"),
    ],
)
def test_a_wrong_list_says_what_is_allowed(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        weights(**settings)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_the_manuals_own_course_trains_with_self_correction(corpus, tmp_path, monkeypatch, recipe):
    manual = (ROOT / "docs/method.md").read_text()
    (tmp_path / "my_courses.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    courses = re.search(r"pretrain --courses (\S+)", manual)[1]
    summary = pretrain_encoder(small(corpus, recipe=recipe, courses=courses, steps=2, out="run"))
    assert 0.05 < summary["eval"]["span/positive_rate"] < 0.3
    assert all(logged(tmp_path / "run")[0][f"loss/{name}"] > 0 for name in ("span", "span_lm", "re-span", "re-span_lm"))


def test_the_settings_know_every_auxiliary_loss():
    assert tuple(AUXILIARY_LOSSES) == (*AUXILIARY_NAMES, "distil")  # which only --teacher brings

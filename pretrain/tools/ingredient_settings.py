"""Which ingredients there are, and the settings of each."""

from itertools import combinations

from multicourse.config.training import RunSettings
from multicourse.courses.curriculum import Curriculum
from multicourse.errors import InputError
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.tools.settings import IngredientsSettings
from multicourse.randomness import hashed

COURSE_OF = {"re-mlm": "rtd", "re-slm": "std", "re-rtd": "rtd", "re-std": "std"}
FOURTEEN = {"+".join(losses): losses for size in (1, 2, 3) for losses in combinations(COURSE_OF, size)}
INGREDIENTS = FOURTEEN | {"none": (), "all": tuple(COURSE_OF)}
SHARE_OF_STEPS, SHARE_OF_RATE = 1 / 10, 1 / 3
OVERRIDES = {"warmup", "seed", "batch_size", "seq_len", "dropout", "corpus"}


def chosen_ingredients(only: list[str]) -> list[str]:
    by_losses = {frozenset(losses): name for name, losses in INGREDIENTS.items()}
    by_word = {str(number): name for number, name in enumerate(FOURTEEN, 1)} | {"none": "none", "all": "all"}
    names = []
    for entry in only:
        losses = frozenset(map(str.strip, entry.lower().split("+")))
        if not (name := by_word.get(entry.lower().lstrip("0")) or by_losses.get(losses)):
            raise InputError(
                f"--only {entry}: give a number from 1 to 14, or join some of {', '.join(COURSE_OF)} with +."
            )
        names.append(name)
    return list(dict.fromkeys(names or FOURTEEN))


def ingredient_settings(
    name: str, settings: IngredientsSettings, parent: PretrainSettings, step: int
) -> PretrainSettings:
    """`step` is where the branch leaves the parent."""
    losses, courses = INGREDIENTS[name], _courses(settings, parent)
    if lacking := sorted({COURSE_OF[loss] for loss in losses} - set(courses)):
        raise InputError(
            f"{name} needs the course {lacking[0]}, which {settings.from_} was not taught. Choose others with --only, "
            f"or first run `multicourse pretrain --init-from {settings.from_} --courses rtd,std,itd`."
        )
    if parent.freeze_generator and {"re-mlm", "re-slm"} & set(losses):
        raise InputError(f"{settings.from_} has a frozen generator. Pass --only re-rtd,re-std,re-rtd+re-std.")
    possible = [loss for loss, course in COURSE_OF.items() if course in courses]

    changes = settings.model_dump(include={*RunSettings.model_fields, "compile", "graphs"}) | {"overwrite": False}
    changes |= settings.model_dump(include=OVERRIDES, exclude_defaults=True)
    changes |= {
        "courses": [*courses, *(f"re-{course}" for course in ("rtd", "std") if course in courses)],
        "skip_losses": [loss for loss in parent.skip_losses if loss not in COURSE_OF]
        + [loss for loss in possible if loss not in losses],
        "loss_weights": {loss: size for loss, size in parent.loss_weights.items() if size or loss not in COURSE_OF},
        "steps": settings.steps or max(round(SHARE_OF_STEPS * step), 1),
        "train_minutes": settings.train_minutes,
        "check": None,
        "lr": settings.lr or SHARE_OF_RATE * parent.lr,
        # These serve only the first steps of a run.
        "correction_start": 0,
        "settle_steps": 0,
        "temperature": 1,
    }
    if settings.corpus and len(settings.corpus) != len(parent.corpus):
        changes["corpus_weights"] = []
    if settings.distinct_text:
        changes["seed"] = int(hashed(changes.get("seed", parent.seed), name)[0]) >> 1
    ingredient = parent.replace(**changes)
    if _trains_generator(ingredient) != _trains_generator(parent):
        raise InputError(f"{name} and {settings.from_} differ in whether the generator learns. Use --only.")
    return ingredient


def _courses(settings: IngredientsSettings, parent: PretrainSettings) -> list[str]:
    """The parent's courses, without those of self-correction."""
    imported = sorted({entry for entry in parent.courses if ":" in entry})
    if imported != sorted(set(settings.own_courses)):
        remedy = (
            f"pass --own-courses {','.join(imported)} if you trust that code" if imported else "leave out --own-courses"
        )
        raise InputError(f"{settings.from_} was taught {', '.join(parent.courses)}. To branch it, {remedy}.")
    entries = (entry if ":" in entry else entry.lower() for entry in parent.courses)
    return [entry for entry in entries if entry not in COURSE_OF]


def _trains_generator(settings: PretrainSettings) -> bool:
    return Curriculum.from_settings(settings, frozen_generator=settings.freeze_generator).trains_generator

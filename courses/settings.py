"""The options of the courses. The rates that the papers leave open are listed in docs/method.md."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, field_validator

from multicourse.config.settings import CommaList, Location, NamedValues, Settings

Rate = Annotated[float, Field(gt=0, le=0.5)]

AUXILIARY_NAMES = ("clm", "rep")  # of the classes in curriculum.AUXILIARY_LOSSES, which --help must not import
SELF_CORRECTION_OPTIONS = ("correction_share", "correction_start", "mask_swaps_again")


class CourseSettings(Settings):
    """Courses."""

    courses: CommaList[str] = ["rtd", "std", "itd"]
    """What to teach: rtd, std and itd (replaced, swapped and inserted token detection), re-rtd and re-std
    (self-correction), or your own course as module:Class. Three go alone: mlm is BERT's masked language modelling,
    neighbours adapts a sentence encoder, and spans is the default with --teacher. With --init-from, the default follows
    the model."""
    auxiliary_losses: CommaList[str] = ["clm", "rep"]
    """Further losses of the encoder: clm (corrective language modelling), rep (repeat detection), or none. Each is
    left out if the courses give it nothing to work on. Naming one in --courses adds it."""
    teacher: Location | None = None
    """A public encoder, or a model folder, for the new one to start from and learn from. It gives the defaults of
    --init-from, --keep-layers, --keep-neurons and --keep-tokens, and adds the loss distil."""
    schedule: Literal["full", "split", "mixed"] = "mixed"
    """full gives every sequence every course, as in the paper. split gives each sequence one course, and mixed puts all
    corruptions into it at a share of their rates. Those two cost one pass."""
    correction_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of sequences that self-correction applies to."""
    correction_start: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the run after which self-correction starts."""
    loss_weights: NamedValues[NonNegativeFloat] = {}
    """Weights of single losses, as in rtd=20,re-mlm=0.5. The losses are mlm, slm, re-mlm and re-slm for the
    generator (weight 1), and for the encoder rtd, std, itd, re-rtd, re-std, clm and rep (weight 1) and distil (10).
    Beside distil, rep has the weight 3."""
    skip_losses: CommaList[str] = []
    """Losses to switch off, as in re-mlm,re-std."""
    discriminator_weight: NonNegativeFloat = 3.0
    """The weight of each detection loss that --loss-weights does not name."""
    mask_rate: Rate = 0.15
    """The share of tokens that rtd chooses."""
    swap_rate: Rate = 0.15
    """The share of tokens that std moves."""
    insert_rate: Rate = 0.15
    """Tokens that itd inserts, per token of text."""
    whole_words: bool = False
    """Mask whole words in rtd, not single tokens."""
    swap_label: Literal["differs", "moved"] = "differs"
    """What std should flag: a token that differs from the original, or every position that took part in a swap."""
    mask_swaps_again: bool = False
    """In re-slm, show the generator a mask in place of the swapped-in token."""

    def canonical_courses(self) -> dict[str, list[str]]:
        """The three lists of names, in one form for all the ways of writing them, so that runs can be compared."""
        entries = {entry if ":" in entry else entry.lower() for entry in self.courses}
        return {
            "courses": sorted(entries.difference(AUXILIARY_NAMES)),
            "auxiliary_losses": sorted(entries.intersection(AUXILIARY_NAMES).union(self.auxiliary_losses)),
            "skip_losses": sorted(set(self.skip_losses)),
        }

    @field_validator("auxiliary_losses")
    @classmethod
    def _check_auxiliary(cls, names: list[str]) -> list[str]:
        names = [name.lower() for name in names]
        if names == ["none"]:
            return []
        for name in names:
            if name not in AUXILIARY_NAMES:
                raise ValueError(f"choose from {', '.join(AUXILIARY_NAMES)}, or give none alone")
        return names

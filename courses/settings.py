"""The options of the courses. The rates that the papers leave open are listed in docs/method.md."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from multicourse.config.settings import CommaList, NamedValues, Settings

Rate = Annotated[float, Field(gt=0, le=0.5)]

PAPERS_COURSES = ["rtd", "std", "itd", "re-rtd", "re-std"]


class CourseSettings(Settings):
    """Courses."""

    courses: CommaList[str] = PAPERS_COURSES
    """What to teach: rtd, std and itd (replaced, swapped and inserted token detection), re-rtd and re-std
    (self-correction), clm (corrective language modelling), rep (repeat detection), or your own course as module:Class.
    mlm, alone, is BERT's masked language modelling. An option of self-correction makes the default the paper's five."""
    schedule: Literal["full", "split", "mixed"] = "full"
    """full gives every sequence every course, as in the paper. split gives each sequence one course, and mixed puts all
    corruptions into it at a share of their rates. Both cost one pass. With --courses, the default is full."""
    correction_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of sequences that self-correction applies to."""
    correction_start: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the run after which self-correction starts."""
    loss_weights: NamedValues[NonNegativeFloat] = {}
    """Weights of single losses, as in rtd=20,re-mlm=0.5. The losses are mlm, slm, re-mlm and re-slm for the
    generator (weight 1), and rtd, std, itd, re-rtd, re-std, and clm and rep (weight 1), for the discriminator."""
    skip_losses: CommaList[str] = []
    """Losses to switch off, as in re-mlm,re-std."""
    discriminator_weight: NonNegativeFloat = 50.0
    """The weight of each detection loss that --loss-weights does not name. With --courses, the default is 50."""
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

    def teaches(self, entry: str) -> bool:
        return entry in map(str.lower, self.courses)

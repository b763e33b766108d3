"""The commands that span stages."""

from multicourse.core.command import Command
from multicourse.workflows.settings import RobustSettings, SoupSettings

SOUP = Command(
    "soup",
    "Merge ingredients, checkpoints or fine-tuned models into one, by a mean of their weights.",
    SoupSettings,
    "multicourse.workflows.soup:make_soup",
    show="multicourse.soup.report:show_soup",
)
ROBUST = Command(
    "robust",
    "Adapt a question-answering model to new domains from about a hundred questions each.",
    RobustSettings,
    "multicourse.workflows.robust:train_robust",
    show="multicourse.workflows.robust_report:show_robust",
)

COMMANDS = (SOUP, ROBUST)

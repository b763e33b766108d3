"""The commands that span stages."""

from multicourse.core.command import Command
from multicourse.report.settings import ReportSettings
from multicourse.workflows.pipeline.settings import PipelineSettings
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
REPORT = Command(
    "report",
    "Write one HTML page of any runs' curves, health and results.",
    ReportSettings,
    "multicourse.report.page:write_report",
    show="multicourse.report.page:show_report",
)
PIPELINE = Command(
    "pipeline",
    "Run every stage, from raw text to a fine-tuned model and a report, from one YAML file.",
    PipelineSettings,
    "multicourse.workflows.pipeline.pipeline:run_pipeline",
    show="multicourse.workflows.pipeline.pipeline:show_pipeline",
    takes_configs=True,
)

COMMANDS = (SOUP, ROBUST, REPORT, PIPELINE)

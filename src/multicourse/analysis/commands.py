"""The commands that look inside encoders."""

from multicourse.analysis.settings import ProbeSettings, SimilaritySettings
from multicourse.core.command import Command

PROBE = Command(
    "probe",
    "Find what each layer of a frozen encoder knows, by SentEval's tasks or ones built from your text.",
    ProbeSettings,
    "multicourse.analysis.probing:probe_layers",
    show="multicourse.analysis.display:show_probes",
)
SIMILARITY = Command(
    "similarity",
    "Compare two encoders layer by layer with CCA and CKA, or one before and after an inner loop.",
    SimilaritySettings,
    "multicourse.analysis.similarity:compare_layers",
    show="multicourse.analysis.display:show_similarity",
)

COMMANDS = (PROBE, SIMILARITY)

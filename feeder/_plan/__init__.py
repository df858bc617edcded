"""Lengths -> which clips, at which step, on which rank. No I/O."""

from feeder._plan.chance import keyed_words
from feeder._plan.epochs import plan_epoch, plan_visits
from feeder._plan.plan import Plan, Rows
from feeder._plan.selection import Selection, occurrences, share_out
from feeder._plan.settings import PlanSettings, SplitSettings
from feeder._plan.utterances import Utterances

__all__ = [
    "Plan",
    "PlanSettings",
    "Rows",
    "Selection",
    "SplitSettings",
    "Utterances",
    "keyed_words",
    "occurrences",
    "plan_epoch",
    "plan_visits",
    "share_out",
]

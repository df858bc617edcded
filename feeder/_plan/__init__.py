"""Lengths -> which clips, at which step, on which rank. No I/O."""

from feeder._plan.chance import keyed_words
from feeder._plan.plan import Plan, Rows, plan_epoch
from feeder._plan.selection import Selection, share_out
from feeder._plan.settings import PlanSettings, SplitSettings

__all__ = [
    "Plan",
    "PlanSettings",
    "Rows",
    "Selection",
    "SplitSettings",
    "keyed_words",
    "plan_epoch",
    "share_out",
]

"""From draws and an epoch's layouts to its plan."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from feeder._plan.dealing import plan_lines
from feeder._plan.endless import plan_endlessly
from feeder._plan.even import plan_evenly
from feeder._plan.plan import Plan
from feeder._plan.selection import Selection
from feeder._plan.settings import PlanSettings
from feeder._plan.turn import Turn
from feeder._plan.utterances import Utterances
from feeder._plan.vits import plan_wrapped_buckets
from feeder._wire.address import Layout

_PLANNERS = {"endless": plan_endlessly, "even": plan_evenly, "vits": plan_wrapped_buckets}


def plan_epoch(
    selection: Selection,
    settings: PlanSettings,
    seed: int,
    epoch: int,
    layout: Layout,
    earlier: Sequence[tuple[Layout, int]] = (),
) -> Plan:
    """Plan what is left of an epoch after `earlier` layouts, each with the steps that it took."""
    planner = _PLANNERS.get(settings.sampler, plan_lines)
    opening = next((past for past, steps in earlier if steps), None)
    seen = np.empty(0, dtype=np.int64)
    for number, (past, steps) in enumerate(earlier):
        plan = planner(Turn(selection, settings, seed, epoch, past, number, seen, opening or past))
        seen = np.concatenate([seen, plan.draws_before(steps)])
    number = len(earlier)
    return planner(Turn(selection, settings, seed, epoch, layout, number, seen, opening or layout))


def plan_visits(
    speakers: Selection,
    utterances: Utterances,
    settings: PlanSettings,
    seed: int,
    epoch: int,
    layout: Layout,
    earlier: Sequence[tuple[Layout, int]] = (),
) -> Plan:
    """The same where a draw is a visit to a speaker, and takes several rows."""

    def in_speakers(layout: Layout) -> Layout:
        return Layout(layout.world_size, settings.rows(layout) // utterances.count)

    earlier = [(in_speakers(past), steps) for past, steps in earlier]
    plainly = replace(settings, sampler="random")
    visits = plan_epoch(speakers, plainly, seed, epoch, in_speakers(layout), earlier)
    return utterances.fill(visits, seed, epoch)

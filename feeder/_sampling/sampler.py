"""From draws and an epoch's layouts to its plan."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from feeder._sampling.batching import plan_lines
from feeder._sampling.endless import plan_endlessly
from feeder._sampling.even import plan_evenly
from feeder._sampling.plan import EpochPlan, SamplerContext
from feeder._sampling.selection import ClipSelector
from feeder._sampling.settings import SamplerSettings
from feeder._sampling.utterances import UtteranceSampler
from feeder._sampling.vits import plan_wrapped_buckets
from feeder._wire.address import EpochLayout

_PLANNERS = {"endless": plan_endlessly, "even": plan_evenly, "vits": plan_wrapped_buckets}


def plan_epoch(
    selection: ClipSelector,
    settings: SamplerSettings,
    seed: int,
    epoch: int,
    layout: EpochLayout,
    earlier: Sequence[tuple[EpochLayout, int]] = (),
) -> EpochPlan:
    """Plan what is left of an epoch after `earlier` layouts, each with the steps that it took."""
    planner = _PLANNERS.get(settings.sampler, plan_lines)
    opening = next((past for past, steps in earlier if steps), None)
    seen = np.empty(0, dtype=np.int64)
    for number, (past, steps) in enumerate(earlier):
        plan = planner(
            SamplerContext(selection, settings, seed, epoch, past, number, seen, opening or past)
        )
        seen = np.concatenate([seen, plan.draws_before(steps)])
    number = len(earlier)
    return planner(
        SamplerContext(selection, settings, seed, epoch, layout, number, seen, opening or layout)
    )


def plan_visits(
    speakers: ClipSelector,
    utterances: UtteranceSampler,
    settings: SamplerSettings,
    seed: int,
    epoch: int,
    layout: EpochLayout,
    earlier: Sequence[tuple[EpochLayout, int]] = (),
) -> EpochPlan:
    """The same where a draw is a visit to a speaker, and takes several rows."""

    def in_speakers(layout: EpochLayout) -> EpochLayout:
        return EpochLayout(layout.world_size, settings.rows(layout) // utterances.count)

    earlier = [(in_speakers(past), steps) for past, steps in earlier]
    plainly = replace(settings, sampler="random")
    visits = plan_epoch(speakers, plainly, seed, epoch, in_speakers(layout), earlier)
    return utterances.fill(visits, seed, epoch)

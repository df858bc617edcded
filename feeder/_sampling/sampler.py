"""Plans an epoch with the sampler that the settings choose."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from feeder._sampling.context import SamplerContext
from feeder._sampling.endless import plan_endless
from feeder._sampling.even import plan_even
from feeder._sampling.length import plan_by_length
from feeder._sampling.plan import EpochPlan
from feeder._sampling.selection import ClipSelector
from feeder._sampling.settings import SamplerSettings
from feeder._sampling.simple import plan_random, plan_sorted
from feeder._sampling.utterances import UtteranceSampler
from feeder._sampling.vits import plan_vits
from feeder._wire.address import EpochLayout

# The function for each value of the `sampler` setting.
_SAMPLERS: dict[str, Callable[[SamplerContext], EpochPlan]] = {
    "length": plan_by_length,
    "random": plan_random,
    "sorted": plan_sorted,
    "speaker": plan_sorted,  # its `ClipSelector.keys` are speakers instead of lengths
    "even": plan_even,
    "endless": plan_endless,
    "vits": plan_vits,
}


def plan_epoch(
    selector: ClipSelector,
    settings: SamplerSettings,
    seed: int,
    epoch: int,
    layout: EpochLayout,
    earlier: Sequence[tuple[EpochLayout, int]] = (),
) -> EpochPlan:
    """Plan an epoch, or the rest of it if the run resumed with another layout.

    `earlier` lists the layouts that this epoch had before, each with the number of steps that it
    served. They are planned again to find out which draws have been served.
    """
    sampler = _SAMPLERS[settings.sampler]
    first_layout = next((past for past, steps in earlier if steps), None)

    def plan(layout: EpochLayout, layout_index: int) -> EpochPlan:
        first = first_layout or layout
        # Under a budget, filler could take a batch of long clips past the budget. So whole
        # steps are cut, in which every clip allows the same number of rows.
        ranks = layout.world_size if settings.equal_rows and layout.budget else 1
        joined = replace(layout, world_size=layout.world_size // ranks)
        context = SamplerContext(
            selector, settings, seed, epoch, joined, layout_index, served, first, ranks
        )
        planned = sampler(context)
        if settings.equal_rows:
            return planned.with_equal_rows(ranks, wraps=not context.sums_lengths)
        return planned

    served = np.empty(0, dtype=np.int32)
    for layout_index, (past, steps) in enumerate(earlier):
        served = np.concatenate([served, plan(past, layout_index).draws_before(steps)])
    return plan(layout, len(earlier))


def plan_utterance_epoch(
    speakers: ClipSelector,
    utterances: UtteranceSampler,
    settings: SamplerSettings,
    seed: int,
    epoch: int,
    layout: EpochLayout,
    earlier: Sequence[tuple[EpochLayout, int]] = (),
) -> EpochPlan:
    """Plan an epoch for the `utterances` setting, where a batch has several clips per speaker.

    It first plans random batches of speakers, and then replaces each speaker with its clips.
    """

    def in_speakers(layout: EpochLayout) -> EpochLayout:
        return EpochLayout(layout.world_size, settings.batch_size(layout) // utterances.count)

    earlier = [(in_speakers(past), steps) for past, steps in earlier]
    settings_for_speakers = replace(settings, sampler="random")
    plan = plan_epoch(speakers, settings_for_speakers, seed, epoch, in_speakers(layout), earlier)
    return utterances.expand(plan, seed, epoch)

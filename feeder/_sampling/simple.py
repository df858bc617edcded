"""The samplers "random", "sorted" and "speaker": each shuffles or sorts once, and then cuts."""

from feeder._sampling.batching import BatchedDraws, cut_greedily, plan_buckets
from feeder._sampling.context import SamplerContext
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose
from feeder._sampling.selection import Draws
from feeder._sampling.sorting import occurrences, stable_order


def plan_random(context: SamplerContext) -> EpochPlan:
    """Shuffle the draws. The steps are not shuffled again, so the short batch stays last."""
    return plan_buckets(context, _batch_shuffled, shuffle_steps=False)


def plan_sorted(context: SamplerContext) -> EpochPlan:
    """Sort the draws by `ClipSelector.keys` (length or speaker), and shuffle only the steps."""
    return plan_buckets(context, _batch_sorted, shuffle_steps=True)


def _batch_shuffled(context: SamplerContext, draws: Draws, clip_count: int) -> BatchedDraws:
    draws = context.without_served(draws)
    if not context.settings.shuffle:
        return _cut(context, draws.in_corpus_order())
    return _cut(context, draws[context.permutation(len(draws), RngPurpose.DRAW_ORDER)])


def _batch_sorted(context: SamplerContext, draws: Draws, clip_count: int) -> BatchedDraws:
    draws = context.without_served(draws)
    order = stable_order(draws.clips)
    order = order[stable_order(context.selector.keys[draws.clips][order])]
    order = order[stable_order(occurrences(draws.clips)[order])]
    return _cut(context, draws[order])


def _cut(context: SamplerContext, draws: Draws) -> BatchedDraws:
    max_rows = context.max_rows(draws.max_lengths)
    return BatchedDraws(draws, max_rows, cut_greedily(max_rows))

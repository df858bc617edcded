"""Rules that every kind of field must follow, including those added later."""

import inspect
from collections import Counter

import pytest

from feeder._features.base import Feature
from feeder._features.batched_call import BatchedCallSettings
from feeder._features.kinds.spectrogram import PresetSettings, StftFeature
from feeder._features.registry import KINDS
from feeder._features.settings import StoreSettings
from feeder._features.stored import StoredFeature


def subclasses(base):
    return {each for child in base.__subclasses__() for each in (child, *subclasses(child))}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_setting_that_changes_values_is_in_the_fingerprint(kind):
    """A preset only gives defaults, and storing or batching a function changes no value."""
    neutral = {PresetSettings, StoreSettings, BatchedCallSettings}
    counted = [*kind.fingerprint.always, *kind.fingerprint.when_set]
    assert Counter(counted) == Counter(set(kind.groups) - neutral)


def test_every_feature_has_a_store_tag_of_its_own():
    """With an inherited tag, two features could read each other's stored values."""
    features = subclasses(Feature) - {StoredFeature, StftFeature}
    tags = Counter(each.store_tag for each in features if not inspect.isabstract(each))
    assert len(tags) > len(KINDS)
    assert [tag for tag, count in tags.items() if count > 1] == []

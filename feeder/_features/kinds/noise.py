"""TODO."""

from feeder._features.kinds.array import PlaceholderArray


class NoiseFeature(PlaceholderArray):
    """Has no length of its own: its field fills a width that it takes from another."""

    store_tag = "Noise"
    own_dependencies = ()

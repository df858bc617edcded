"""The feature store: it keeps costly arrays on disk, under keys that say how they were made.

A `FeatureStore` (`store.py`) has one `FeatureCollection` (`collection.py`) for each feature and
its settings. A collection has one *entry* for each clip: an array, or the reason why making it
failed. `files.py` and `rows.py` define the format on disk, `snapshot.py` reads it, and `pruning.py`
removes entries.
"""

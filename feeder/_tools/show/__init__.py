"""The page that `feeder show` writes."""

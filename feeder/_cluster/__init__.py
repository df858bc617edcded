"""Runs replicas of the daemon, and the workers of `feeder prepare`, on a Ray cluster."""

"""Replicas of the daemon on a Ray cluster."""

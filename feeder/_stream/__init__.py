"""Corpus + plan + fields: address -> batch, for the daemon and the commands alike."""

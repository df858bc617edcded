"""The parsers that the readers of corpus formats share."""

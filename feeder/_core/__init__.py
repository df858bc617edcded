"""The basics that the other packages share, such as errors, settings, array types and keys."""

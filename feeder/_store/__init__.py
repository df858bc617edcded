"""Arrays that are costly to make, kept on disk by what they were made from."""

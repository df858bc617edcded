"""One module for each kind of field, with its settings, its shape and its computation."""

"""What `loader.info` says of a stream's fields."""

from typing import Any

from feeder._batch.builder import Builder
from feeder._batch.fields import PaddedField, StackedField


def describe(builder: Builder) -> dict[str, dict[str, Any]]:
    """Each field's type and shape. None is an axis that varies, or what only values tell."""
    described: dict[str, dict[str, Any]] = {}
    for name, field in builder.fields.items():
        dtype = None if field.dtype is None else field.dtype.name
        if isinstance(field, PaddedField):
            inner = field.track.inner_shape
            shape = None if inner is None else list(field.shape(None, inner, None))
            if shape and field.spreads_rows:
                del shape[1]
            described[name] = {"dtype": dtype, "shape": shape}
            described[f"{name}_lengths"] = {"dtype": field.form.lengths_dtype, "shape": [None]}
            if field.sample_rate:
                described[name] |= {"sample_rate": field.sample_rate}
                described[name] |= {"hop_length": field.hop_length}
        elif isinstance(field, StackedField):
            described[name] = {"dtype": dtype, "shape": None}
        else:
            described[name] = {"dtype": dtype or "string", "shape": [None, *field.inner_shape]}
    return described

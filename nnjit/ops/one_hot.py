"""Class indices as rows of zeros with a single one."""

from typing import Any

import numpy as np

from nnjit.errors import DataError, TraceError
from nnjit.graph import Size, Value
from nnjit.graph.size import Length
from nnjit.graph.trace import at_users_line
from nnjit.ops.creation import checked_length, positions
from nnjit.ops.dispatch import array_function, as_array
from nnjit.ops.elementwise import indicator
from nnjit.ops.index import Take, checked_indices
from nnjit.ops.shape import expand_dims


def one_hot(indices: Any, num_classes: Length = -1) -> Any:
    """Integers with a new last axis of `num_classes`, which is 1 at each index and 0 elsewhere.

    Indices in a plain array are checked at once, and -1 classes means one more than the largest of them. A traced index
    that is out of range gives a row of zeros.
    """
    if not isinstance(num_classes, Size) and num_classes == -1:
        if isinstance(indices, Value):
            raise TraceError(at_users_line("one_hot needs `num_classes`, since a shape cannot depend on traced data."))
        if not (array := as_array(indices, "indices")).size:
            raise DataError("one_hot needs `num_classes`, since there are no indices to infer it from.")
        num_classes = int(array.max(initial=0)) + 1 if array.dtype.kind == "i" else 1
    count = checked_length("num_classes", num_classes)
    return _one_hot(checked_indices(indices, count, wraps=False), count)


@array_function("indices")
def _one_hot(indices: Value, count: Length) -> Value:
    classes = positions(count)
    looked_up = Take(0)(classes, indices)  # the same indices; but a model checks those of a lookup, and names a bad one
    return indicator(np.equal, np.dtype(np.int64), expand_dims(looked_up, -1), classes)

"""Numbers and records as text."""

import difflib
from collections.abc import Iterable
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.trees import Several, declared


def value_range(values: ArrayLike, style: str = ".4g") -> str:
    """The one value, or the least and the greatest."""
    known = np.asarray(values)[~np.isnan(values)]
    ends = [format(end, style) for end in (known.min(), known.max())] if known.size else ["none"]
    return " to ".join(dict.fromkeys(ends))


def in_curves(found: np.ndarray) -> str:
    """The opening of a remark about some curves of a batch."""
    return f"in {np.sum(found):,} of the curves, " * (found.size > 1)


def as_call(record: Any) -> str:
    """The call that builds it, without defaults, and with large arrays given by shape."""

    def show(value: Any) -> str:
        if isinstance(value, Several):
            return f"[{', '.join(map(show, value))}]"
        if not isinstance(value, Array | np.ndarray) or isinstance(value, jax.core.Tracer):
            return repr(value)
        if value.size > 4:
            return f"<array {value.shape}>"
        return np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.6g}".format})

    fields = [(f, getattr(record, f.name)) for f in declared(record)]
    shown = [f"{f.name}={show(v)}" for f, v in fields if v is not None and repr(v) != repr(f.default)]
    return f"{type(record).__name__}({', '.join(shown)})"


def readable(number: Any) -> str:
    """Four digits, or for a large number all of them to one decimal."""
    return f"{number:,.1f}" if 1000 <= abs(number) < 1e10 else f"{number:.4g}"


def nearest(word: Any, known: Iterable) -> str:
    """A sentence that offers the closest match, or else the choices."""
    choices = {str(own).casefold(): own for own in known}
    if match := difflib.get_close_matches(str(word).casefold(), choices, 1, 0.5):
        return f"Did you mean {choices[match[0]]!r}?"
    listed = [repr(own) for own in islice(choices.values(), 12)] + ["…"] * (len(choices) > 12)
    return f"Use one of {', '.join(listed)}." if choices else "Leave it out."

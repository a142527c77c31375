"""Dates as float64 days since 1970 UTC, and durations as days."""

import datetime
import sys
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

NUMBERS, DATES, DURATIONS = "numbers", "dates", "durations"
_MICROSECONDS_A_DAY = 86_400_000_000
# Years and months have no fixed length in days, and a day holds more than 2⁶³ of the finest ticks.
_COUNTABLE = {"Y": "s", "M": "s", "W": "D", "ps": "ns", "fs": "ns", "as": "ns", "generic": "D"}


class Times(NamedTuple):
    array: np.ndarray  # datetime64 in UTC, or timedelta64
    zone: datetime.tzinfo | None = None

    @property
    def kind(self) -> str:
        return DATES if self.array.dtype.kind == "M" else DURATIONS


def is_pandas(values: Any, *classes: str) -> bool:
    """Whether it is of one of these pandas classes. That never needs pandas to be imported."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(values, tuple(getattr(pandas, name) for name in classes))


def is_missing(item: Any) -> bool:
    """Whether it is None, NaN, NaT or pandas' NA, which is neither equal nor unequal to itself."""
    same = item == item
    return item is None or (not same if isinstance(same, bool | np.bool_) else same is item)


def is_time(item: Any) -> bool:
    times = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64
    return isinstance(item, times) or is_pandas(item, "Period")


def find_times(values: Any, name: str) -> Times | None:
    """The values, with NaT where they are missing, if they are dates or durations."""
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "kind", None) in ("b", "i", "u", "f"):
        return None
    if is_pandas(dtype, "PeriodDtype"):
        values = sys.modules["pandas"].PeriodIndex(values).to_timestamp()
    if getattr(dtype, "kind", None) == "M" and not isinstance(dtype, np.dtype):  # zoned, or from Arrow
        index = sys.modules["pandas"].DatetimeIndex(values)
        return Times((index if index.tz is None else index.tz_convert(None)).to_numpy(), index.tz)
    try:
        array = np.asanyarray(values)
    except (TypeError, ValueError):  # traced or ragged, which is for the reader of numbers to handle
        return None
    if array.dtype.kind in "mM":
        zone = getattr(dtype, "time_zone", None)  # Polars
        array = np.where(np.ma.getmask(array), np.array("NaT", array.dtype), array)
        return Times(array, ZoneInfo(zone) if zone else None)
    return _from_objects(array, name) if array.dtype == object else None


def _from_objects(array: np.ndarray, name: str) -> Times | None:
    known = np.array([not is_missing(item) for item in array.flat], bool).reshape(array.shape)
    known &= ~np.ma.getmaskarray(array)
    items = np.asarray(array)[known]
    if not len(items) or not is_time(items[0]):
        return None
    scalars = [numpy_time(item) for item in items]
    for item, scalar in zip(items, scalars, strict=True):
        if type(scalar) is not type(scalars[0]):
            raise TypeError(f"`{name}` mixes {items[0]!r} with {item!r}. Give values of one kind.")
    found = np.array(scalars)
    times = np.full(array.shape, "NaT", found.dtype)
    times[known] = found
    return Times(times, getattr(items[0], "tzinfo", None))


def numpy_time(item: Any) -> Any:
    """A date as a datetime64 in UTC, or a duration as a timedelta64."""
    if is_pandas(item, "Period"):
        item = item.to_timestamp()
    if is_pandas(item, "Timestamp", "Timedelta"):
        return item.to_numpy()
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(item, datetime.date):
        return np.datetime64(item)
    return np.timedelta64(item) if isinstance(item, datetime.timedelta) else item


def to_days(times: Times) -> tuple[np.ndarray, np.ndarray]:
    """Days, with NaN for NaT, and what rounding took from each. Every resolution gives the same float."""
    unit: Any = np.datetime_data(times.array.dtype)[0]
    unit = _COUNTABLE.get(unit, unit)
    array = times.array.astype(f"{times.array.dtype.kind}8[{unit}]")
    ticks_a_day = np.timedelta64(1, "D") // np.timedelta64(1, unit)
    ticks = np.where(np.isnat(array), 0, array.astype(np.int64))
    rest = np.fmod(ticks, ticks_a_day)  # towards 0, so that a short negative duration keeps its digits
    whole, part = (ticks - rest) // ticks_a_day, rest / ticks_a_day
    days = np.where(np.isnat(array), np.nan, whole + part)
    return days, part - (days - whole)


def from_days(days: Any, kind: str) -> np.ndarray:
    """datetime64 in UTC or timedelta64, to the microsecond."""
    part, whole = np.modf(np.nan_to_num(days))
    ticks = whole.astype(int) * _MICROSECONDS_A_DAY + np.rint(part * _MICROSECONDS_A_DAY).astype(int)
    times = np.asarray(ticks).astype("M8[us]" if kind == DATES else "m8[us]")
    return np.where(np.isnan(days), np.array("NaT", times.dtype), times)

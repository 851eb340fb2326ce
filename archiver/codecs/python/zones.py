"""The time zones of pytz and dateutil, saved by name.

pandas 2 uses pytz for its zones, but pandas 3 does not install pytz. If pytz is missing, its zones
load as zones of the standard library.
"""

from __future__ import annotations

import datetime
import importlib
import re
import zoneinfo
from typing import Any

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver

_KEY = re.compile(r"[A-Za-z][\w+-]*(/[\w+-]+)*", re.ASCII)


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


_pytz, _dateutil = _optional("pytz"), _optional("dateutil.tz")


def whole(zone: Any) -> Any:
    """Return the full zone. pytz gives each datetime a variant that is fixed at one offset."""
    is_part = _pytz and isinstance(zone, _pytz.tzinfo.DstTzInfo)
    return _pytz.timezone(zone.zone) if is_part and zone.zone in _pytz.all_timezones_set else zone


def _reduce_pytz(zone: Any, saver: Saver) -> Any:
    if type(zone) is type(_pytz.FixedOffset(1)):
        return kinds.pytz_offset, (zone.utcoffset(None) // datetime.timedelta(minutes=1),)
    is_named = zone.zone in _pytz.all_timezones_set
    if not is_named or type(zone) is not type(_pytz.timezone(zone.zone)):
        return NotImplemented
    fixed = () if whole(zone) is zone else (zone._utcoffset, zone._dst, zone._tzname)
    return kinds.pytz_zone, (zone.zone, *fixed)


def _pytz_zone(loader: Loader, key: Any, *fixed: Any) -> datetime.tzinfo:
    zone = _pytz.timezone(expect(key, str)) if _pytz else None
    if not fixed:
        return zone or (datetime.timezone.utc if key == "UTC" else zoneinfo.ZoneInfo(_key(key)))
    offset, _, name = fixed
    return getattr(zone, "_tzinfos", {}).get(fixed) or datetime.timezone(offset, name)


def _pytz_offset(loader: Loader, minutes: Any) -> datetime.tzinfo:
    offset = datetime.timedelta(minutes=expect(minutes, int))
    return _pytz.FixedOffset(minutes) if _pytz else datetime.timezone(offset)


def _key(key: Any) -> str:
    """Refuse a path, which dateutil would open."""
    require(_KEY.fullmatch(expect(key, str)), f"{key!r} is not the name of a time zone")
    return key


def _reduce_dateutil(zone: Any, saver: Saver) -> Any:
    if type(zone) in (_dateutil.tzutc, _dateutil.tzlocal):
        return kinds.dateutil_zone, (type(zone).__name__,)
    if type(zone) is _dateutil.tzoffset:
        return kinds.dateutil_zone, ("tzoffset", zone.tzname(None), zone.utcoffset(None))
    key = str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2]
    if _KEY.fullmatch(key) and type(named := _dateutil.gettz(key)) is type(zone) and named == zone:
        return kinds.dateutil_zone, ("gettz", key)
    return NotImplemented


def _dateutil_zone(loader: Loader, maker: Any, *args: Any) -> datetime.tzinfo:
    from dateutil import tz

    if maker == "tzoffset":
        return tz.tzoffset(expect(args[0], str, type(None)), expect(args[1], datetime.timedelta))
    if maker != "gettz":
        return {"tzutc": tz.tzutc, "tzlocal": tz.tzlocal}[maker]()
    zone = tz.gettz(_key(*args))
    if zone is None:
        raise ValueError(f"the time zone {args[0]} is unknown here")
    return zone


def _weekday(loader: Loader, day: Any, count: Any) -> Any:
    from dateutil.relativedelta import weekday

    return weekday(expect(day, int), expect(count, int, type(None)))


def _reduce_weekday(day: Any, saver: Saver) -> Any:
    is_plain = type(day) is _optional("dateutil.relativedelta").weekday
    return (kinds.dateutil_weekday, (day.weekday, day.n)) if is_plain else NotImplemented


REDUCERS: dict[type, Any] = {}
if _pytz:
    REDUCERS |= dict.fromkeys((_pytz.BaseTzInfo, type(_pytz.FixedOffset(1))), _reduce_pytz)
if _dateutil:
    _ZONES = _dateutil.tzutc, _dateutil.tzlocal, _dateutil.tzoffset, _dateutil.tzfile
    REDUCERS |= dict.fromkeys(_ZONES, _reduce_dateutil)
    REDUCERS[_optional("dateutil.relativedelta").weekday] = _reduce_weekday

RULES = kind_rules(
    pytz_zone=_pytz_zone,
    pytz_offset=_pytz_offset,
    dateutil_zone=_dateutil_zone,
    dateutil_weekday=_weekday,
)

"""Usage as people read it: rows by key, model and day, their total, and the same as CSV."""

import csv
import io
import re
from collections import defaultdict
from datetime import date, timedelta
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator

from gateway.access.budgets import today
from gateway.database.rows import Counts, Selection, Usage

Json = dict[str, Any]

GROUPS = ("key", "model", "day")
DEFAULT_DAYS = 30

# Where a spreadsheet would begin a cell. Some split lines at semicolons and tabs, and heed no quotes in doing so.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])""")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+"
_NOT_TEXT = re.compile(rf"[\s']|(?=.*\d)(?:{_MONTH}|[ap]m|[\W\de])*+$|(?:true|false)\s*$", re.IGNORECASE)


def _day(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"\d{4}-\d\d-\d\d", value):  # pydantic would take a timestamp too
        raise ValueError("write a day as YYYY-MM-DD")
    return value


Day = Annotated[date, BeforeValidator(_day)]


class UsageQuery(BaseModel):
    """Which usage to report, and how."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    until: Day | None = None
    """The last day, in UTC. Default: today."""
    since: Day | None = None
    """The first day. Default: 30 days in all."""
    key: str | None = None
    """Only the key of this name."""
    model: str | None = None
    """Only this model."""
    by: str = ",".join(GROUPS)
    """What tells rows apart: some of key, model and day, with commas."""
    format: Literal["json", "csv"] = "json"

    @property
    def groups(self) -> list[str]:
        return [name for name in GROUPS if name in self.by.split(",")]

    @property
    def selection(self) -> Selection:
        until = self.until or today()
        since = self.since or until - min(timedelta(DEFAULT_DAYS - 1), until - date.min)
        return Selection(since, until, self.key, self.model)

    @field_validator("key", "model")
    @classmethod
    def _no_nul(cls, name: str | None) -> str | None:
        if name and "\0" in name:
            raise ValueError("no name has a NUL in it")
        return name

    @field_validator("by")
    @classmethod
    def _known_groups(cls, by: str) -> str:
        if not set((by := by.replace(" ", "")).split(",")) <= set(GROUPS):
            raise ValueError("choose among key, model and day, with commas between")
        return by

    @field_validator("since")
    @classmethod
    def _in_order(cls, since: date | None, info: ValidationInfo) -> date | None:
        if since and since > (until := info.data.get("until") or today()):
            raise ValueError(f"it is after the last day, {until}")
        return since


def report(usage: Usage, wanted: Selection, groups: list[str]) -> Json:
    """The rows, added up over the groups that are not asked for."""
    sums: defaultdict[tuple[tuple[str, str], ...], Counts] = defaultdict(Counts)
    for row, counts in usage.items():
        names = tuple((name, str(value)) for name, value in row._asdict().items() if name in groups)  # the day first
        sums[names] = sums[names].plus(counts)
    return {
        "since": wanted.since.isoformat(),
        "until": wanted.until.isoformat(),
        "rows": [{name: dict(names)[name] for name in groups} | sums[names]._asdict() for names in sorted(sums)],
        "total": reduce(Counts.plus, usage.values(), Counts())._asdict(),
    }


def as_csv(rows: list[Json], groups: list[str]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), [*groups, *Counts._fields])
    writer.writeheader()
    writer.writerows(row | {name: as_text(row[name]) for name in ("key", "model") if name in row} for row in rows)
    return text.getvalue()


def as_text(name: str) -> str:
    """A name behind an apostrophe, if a spreadsheet could take it for a formula, a number, a date or a truth value."""
    marked = _FORMULA.sub(r"\1'", name)
    return f"'{marked}" if _NOT_TEXT.match(name) and not _FORMULA.match(name) else marked

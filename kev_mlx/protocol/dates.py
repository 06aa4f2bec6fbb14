"""Date facts: the model cannot subtract dates, so the gaps between those in a state can be spelled out for it."""

import re
from collections.abc import Mapping
from datetime import date, datetime
from itertools import combinations
from typing import Any

from kev_mlx.errors import Problem, RequestError

MAX_DATES = 128  # the facts grow with the square of this
MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
DATE = re.compile(rf"\b(?:({MONTHS}) (\d{{1,2}}), (\d{{4}})|\d{{4}}-\d{{2}}-\d{{2}})\b")


def with_date_facts(state: Any, text: str) -> Any:
    """The state with a sentence for each pair of dates in `text`, its rendering."""
    facts = " ".join(_fact(*earlier, *later) for earlier, later in combinations(_dates(text).items(), 2))
    if not facts:
        return state
    if isinstance(state, str):
        return state + "\n\ndate_facts: " + facts
    if isinstance(state, Mapping):
        return {**state, "date_facts": facts}
    return [*state, {"date_facts": facts}]


def _dates(text: str) -> dict[str, date]:
    dates: dict[str, date] = {}
    for match in DATE.finditer(text):
        spelling, (month, day, year) = match[0], match.groups()
        if spelling in dates:
            continue
        # By number, because strptime reads month names in the process's locale.
        numeric = f"{year}-{MONTHS.split('|').index(month) + 1}-{day}" if month else spelling
        try:
            dates[spelling] = datetime.strptime(numeric, "%Y-%m-%d").date()
        except ValueError:
            continue
        if len(dates) > MAX_DATES:
            raise RequestError(Problem(("state",), f"More than {MAX_DATES} dates, the limit while date facts are on"))
    return dates


def _fact(first: str, first_day: date, second: str, second_day: date) -> str:
    days = (second_day - first_day).days
    if days == 0:
        return f"{second} is the same day as {first}."
    return f"{second} is {abs(days)} day{'s' * (abs(days) > 1)} {'after' if days > 0 else 'before'} {first}."

"""A table, and the meaning of its columns: from `data.columns.*`, or else from their headers."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fastvar.config.conversion import AUTO
from fastvar.config.data import ColumnsConfig
from fastvar.utils.errors import UserError

NONE = "none"  # the value of a `data.columns.*` setting for no column
DEFAULT_COLUMNS = ColumnsConfig()

# Headers are compared in lower case, letters and digits only. Earlier patterns take precedence.
_HEADERS = {
    "path": [
        "(video|clip|file|rel|relative|full)?(file)?paths?",
        "(video|clip)?file(name)?s?",
        "(video|clip|recording)(name)?s?|framedir",
        "(video|clip)id",
        "youtubeid",
        "name",
        "id",
    ],
    "label": [
        "(class|action|activity)?label(name|text)|(class|action|activity|category)name",
        "(class|action|activity)?labels?",
        "class(es)?",
        "action|activity|behaviou?r|gesture",
        "category|tag",
        "(label|class|action)(id|idx|index)|target",
    ],
    "split": ["(data|dataset)?split", "subset|partition|traintest", "set"],
    "group": ["group(id|name)?", "(subject|person|participant|patient|actor|signer)(id|name)?"],
}
_BOUNDS = {"start": "start|begin|onset|from", "end": "end|stop|finish|offset|to"}
_UNITS = {
    "": "",
    "seconds": "s|secs?|seconds|(hh)?(mm)?ss(ms|msec)?",
    "ms": "ms|msec|milliseconds",
    "frames": "frames?",
}
_MISSING_VALUES = frozenset({"", "-", "?", "n/a", "#n/a", "nan", "null"})
_MAX_LISTED_COLUMNS = 40


@dataclass
class Table:
    """The cells of the file `path`. Every row has at least as many as `header`, which is blank if there is none."""

    path: Path
    header: list[str]
    rows: list[tuple[str, list[str]]] = field(default_factory=list)  # each row's origin, and its cells
    title_rows: list[list[str]] = field(default_factory=list)  # those above the header
    has_decimal_comma: bool = False

    def find_header(self, *names: str) -> int | None:
        """Return the index of the first of `names` in the header, whatever its case and punctuation, or None."""
        keys = list(map(normalize_header, self.header))
        return next((keys.index(key) for key in map(normalize_header, names) if key in keys), None)

    def find_column(self, field_name: str, columns: ColumnsConfig) -> int | None:
        """Return the index of the column for `field_name`, a field of `columns`, or None if there is none."""
        setting = getattr(columns, field_name)
        if setting == NONE:
            return None
        keys = list(map(normalize_header, self.header))
        if setting == AUTO:
            patterns = _HEADERS.get(field_name, [])
            matches = ([index for index, key in enumerate(keys) if re.fullmatch(regex, key)] for regex in patterns)
            indices = next(filter(None, matches), [])
        elif not (indices := [index for index, key in enumerate(keys) if key and key == normalize_header(setting)]):
            if not (setting.isdecimal() and 1 <= int(setting) <= len(keys)):
                raise self.create_error(f"data.columns.{field_name} is {setting!r}, but there is no such column")
            return int(setting) - 1
        if len(indices) > 1 and len({keys[index] for index in indices}) == 1:
            name = self.header[indices[0]]
            raise self.create_error(f"two columns are called {name!r}. Rename one, or set data.columns.{field_name}=N")
        return indices[0] if indices else None

    def get_values(self, index: int) -> list[str]:
        """Return the cells of the column `index`, without the missing ones."""
        return [cell for _, cells in self.rows if (cell := get_cell(cells, index))]

    def create_error(self, reason: str) -> UserError:
        """Return an error for `reason` that lists the columns, by header or else by their first cell."""
        names = self.header if any(self.header) or not self.rows else self.rows[0][1]
        listing = ", ".join(f"{number}: {name!r}" for number, name in enumerate(names[:_MAX_LISTED_COLUMNS], start=1))
        return UserError(f"{self.path}: {reason}. {'Its columns are' if any(self.header) else 'It starts'} {listing}")


def get_cell(cells: list[str], index: int | None) -> str:
    """Return `cells[index]`, or "" if `index` is None or the cell marks a missing value."""
    return "" if index is None or cells[index].lower() in _MISSING_VALUES else cells[index]


@lru_cache(4096)
def normalize_header(header: str) -> str:
    """Return the letters and digits of `header` in lower case."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())


def split_header(header: str) -> set[str]:
    """Return the lowercase words of `header`, which may be in camel case."""
    return set(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", header).lower()))


@lru_cache(4096)
def parse_time_header(header: str) -> tuple[str, str] | None:
    """Return "start" or "end", and the unit or "" if `header` has none. Return None for any other header."""
    for bound, words in _BOUNDS.items():
        for unit, spellings in _UNITS.items():
            quantity = f"(time|timestamp)?(in)?({spellings})"
            pattern = f"(clip|segment|time|t)?({words}){quantity}|{quantity}({words})"
            if re.fullmatch(pattern, normalize_header(header)):
                return bound, unit
    return None


def has_column_numbers(columns: ColumnsConfig) -> bool:
    """Return whether `columns` gives any column by its number."""
    return any(setting.isdecimal() for setting in vars(columns).values())


def count_known_headers(cells: list[str], columns: ColumnsConfig) -> int:
    """Return how many different `cells` are usual headers, or are named in `columns`."""
    named = {normalize_header(name) for name in vars(columns).values() if name not in (AUTO, NONE)}
    return sum(
        (key in named and not key.isdecimal()) or _is_usual_header(key) for key in set(map(normalize_header, cells))
    )


@lru_cache(4096)
def _is_usual_header(key: str) -> bool:
    patterns = "|".join(pattern for patterns in _HEADERS.values() for pattern in patterns)
    return bool(re.fullmatch(patterns, key) or parse_time_header(key))

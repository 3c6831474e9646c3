"""Times in the user's sheets: as people type them, and as Excel then stores them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fundusflow.cohort.cells import MISSING_VALUES, normalize_text, parse_number
from fundusflow.cohort.listing import PathIndex
from fundusflow.cohort.sheets import Sheet, load_sheet
from fundusflow.core.errors import UserError
from fundusflow.timing.resolve import WITHDRAWN

IMAGE_HEADERS = ("image", "file", "filename", "file name")
TIME_HEADERS = ("true_time", "true time", "seconds", "time")
CONFIRMATION_VALUES = ("ok", "yes", "y", "right", "correct", "✓")
WITHDRAWAL_VALUES = ("none", "no timer", "unreadable", "exclude")

DECIMAL_GROUP = r"(\d+(?:[.,]\d+)?)"
MINUTES_SECONDS_PATTERN = re.compile(r"(\d+):([0-5]?\d(?:[.,]\d+)?)(?: ?min)?")
UNITS_PATTERN = re.compile(
    rf"(?:{DECIMAL_GROUP} ?(?:m|mins?|minutes?|'|’|′|分钟?))? ?"
    rf"(?:{DECIMAL_GROUP} ?(?:s|secs?|seconds?|\"|”|′′|''|秒)?)?"
)
# Excel shows a time beyond 24 hours with a day of January 1900.
CLOCK_PATTERN = re.compile(
    r"(?:(1899-12-3[01]|1900-01-0[1-9])[ t])?(\d+):([0-5]?\d):([0-5]\d(?:[.,]\d+)?)(?: ?([ap])m)?"
)


class InvalidTimeError(ValueError):
    """A `cell` that is not an unambiguous time. `reason` completes a sentence about the cell."""

    def __init__(self, cell: str, reason: str) -> None:
        super().__init__(cell, reason)
        self.cell, self.reason = cell, reason


class _ClockTime(NamedTuple):
    hours: int
    minutes: int
    seconds: float


def read_corrections(path: Path, images: list[str]) -> pd.Series:
    """Read a sheet of corrections, or a checked sample, as seconds indexed by `images`.

    The value is WITHDRAWN where the sheet says that the frame has no time, and NaN where the sheet
    has no entry.
    """
    sheet = load_sheet(path, (*IMAGE_HEADERS, *TIME_HEADERS))
    image_header, time_header = (
        _find_header(sheet, IMAGE_HEADERS),
        _find_header(sheet, TIME_HEADERS),
    )
    cells = list(sheet[time_header])
    for row_index, cell in enumerate(cells):
        if normalize_text(cell) in CONFIRMATION_VALUES:
            reading = sheet[_find_header(sheet, ("reading",))][row_index]
            cells[row_index] = reading or WITHDRAWAL_VALUES[0]
    time_cells = (cell for cell in cells if normalize_text(cell) not in WITHDRAWAL_VALUES)
    try:
        seconds_by_cell = parse_time_cells(time_cells, time_header)
    except InvalidTimeError as error:
        location = sheet.format_location([cells.index(error.cell)], time_header)
        raise UserError(f"{location}: '{error.cell}' {error.reason}.") from None
    seconds_by_cell |= {
        cell: WITHDRAWN for cell in cells if normalize_text(cell) in WITHDRAWAL_VALUES
    }

    path_index = PathIndex(images)
    seconds_by_image: dict[str, float] = {}
    row_index_by_image: dict[str, int] = {}
    for row_index, (name, cell) in enumerate(zip(sheet[image_header], cells, strict=True)):
        if cell not in seconds_by_cell:
            continue
        matches = path_index.find_paths(name)
        if len(matches) != 1:
            reason = (
                f"could be {matches[0]} or {matches[1]}. Give its directory too"
                if matches
                else "is not among the images"
            )
            location = sheet.format_location([row_index], image_header)
            raise UserError(f"{location}: '{name}' {reason}.")
        image, seconds = matches[0], seconds_by_cell[cell]
        if seconds_by_image.setdefault(image, seconds) != seconds:
            location = sheet.format_location([row_index_by_image[image], row_index])
            raise UserError(f"{location} give '{name}' two different times.")
        row_index_by_image[image] = row_index
    return pd.Series(seconds_by_image, dtype=float).reindex(images)


def _find_header(sheet: Sheet, candidates: tuple[str, ...]) -> str:
    if header := next(filter(None, map(sheet.find_header, candidates)), None):
        return header
    raise UserError(
        f"{sheet.path} needs a column '{candidates[0]}'. It has: {', '.join(sheet.columns)}."
    )


def parse_time_column(cells: pd.Series, header: str, images: pd.Series) -> pd.Series:
    """Convert the `cells` of the cohort sheet's column `header` to seconds.

    `images` names each cell's frame, for the error message.
    """
    try:
        return cells.map(parse_time_cells(cells, header)).astype(float)
    except InvalidTimeError as error:
        image = images[cells == error.cell].iloc[0]
        raise UserError(
            f"In the sheet's column '{header}', '{error.cell}' (for {image}) {error.reason}."
        ) from None


def parse_time_cells(cells: Iterable[str], header: str = "") -> dict[str, float]:
    """Map each non-empty cell of one column to seconds, or raise InvalidTimeError.

    Excel interprets a typed 1:23 as 1 hour 23 minutes, and stores 01:23:00. The rest of the column
    shows whether that has happened. Plain numbers are seconds, unless `header` says minutes.
    """
    unique_cells = [
        cell for cell in dict.fromkeys(cells) if normalize_text(cell) not in MISSING_VALUES
    ]
    numeric_values = {
        cell: value for cell in unique_cells if (value := parse_number(cell)) is not None
    }
    clock_times = {
        cell: clock_time
        for cell in unique_cells
        if (clock_time := _parse_clock_time(normalize_text(cell)))
    }
    if _are_day_fractions(list(numeric_values.values())):
        clock_times |= {cell: _convert_days(days) for cell, days in numeric_values.items()}
        numeric_values = {}

    normalized_header = normalize_text(header)
    is_in_minutes = re.search(r"\bmin", normalized_header) and not re.search(
        r"sec|:s|\bs\b", normalized_header
    )
    ambiguous_cells = [cell for cell in numeric_values if re.fullmatch(r"[1-9]\.\d{3}", cell)]
    has_decimal_point = any("." in cell for cell in numeric_values.keys() - ambiguous_cells)
    if ambiguous_cells and not is_in_minutes and not has_decimal_point:
        raise InvalidTimeError(
            ambiguous_cells[0],
            "could have a decimal point or a thousands separator. Write it as mm:ss",
        )

    seconds_per_unit = 60 if is_in_minutes else 1
    seconds = {cell: seconds_per_unit * value for cell, value in numeric_values.items()}
    seconds |= _convert_clock_times(clock_times)
    return {
        cell: round(seconds[cell] if cell in seconds else _parse_duration(cell), 3)
        for cell in unique_cells
    }


def _parse_duration(cell: str) -> float:
    """Convert text such as "1:23" or "1 min 23 s" to seconds."""
    text = normalize_text(cell)
    match = MINUTES_SECONDS_PATTERN.fullmatch(text) or UNITS_PATTERN.fullmatch(text)
    if not match or re.fullmatch(r"\d+,\d{3}", cell):
        raise InvalidTimeError(
            cell, "is not a time. Write seconds, such as 83, or mm:ss, such as 1:23"
        )
    minutes, seconds = (float((group or "0").replace(",", ".")) for group in match.groups())
    return 60 * minutes + seconds


def _parse_clock_time(text: str) -> _ClockTime | None:
    if not (match := CLOCK_PATTERN.fullmatch(text)):
        return None
    date, hours, minutes, seconds, meridiem = match.groups()
    hour = int(hours) % 12 + 12 * (meridiem == "p") if meridiem else int(hours)
    days = int(date[-1]) if date and date.startswith("1900") else 0
    return _ClockTime(24 * days + hour, int(minutes), float(seconds.replace(",", ".")))


def _are_day_fractions(values: list[float]) -> bool:
    """Return whether `values` are Excel's fractions of a day.

    Those have many decimals, whereas 0.5 minutes or 0.25 seconds have few.
    """
    if not (values and min(values) >= 0 and 0 < max(values) < 1):
        return False
    return any(round(value, 3) != value for value in values)


def _convert_days(days: float) -> _ClockTime:
    minutes, seconds = divmod(round(days * 86_400, 2), 60)
    return _ClockTime(*divmod(int(minutes), 60), seconds)


def _convert_clock_times(clock_times: dict[str, _ClockTime]) -> dict[str, float]:
    """Convert h:mm:ss cells to seconds, and undo Excel's reading of mm:ss as h:mm."""
    times = clock_times.values()
    whole_minute_times = {
        cell: time for cell, time in clock_times.items() if not time.seconds and any(time)
    }
    # Excel does read 1:23.5 as minutes and seconds, so only whole seconds prove h:mm:ss.
    has_whole_seconds = any(time.seconds and time.seconds % 1 == 0 for time in times)
    is_shifted = not has_whole_seconds and any(time.hours for time in whole_minute_times.values())
    if whole_minute_times and not is_shifted and not any(time.seconds for time in times):
        cell, time = next(iter(whole_minute_times.items()))
        raise InvalidTimeError(
            cell,
            f"could be {time.minutes} minutes, or {time.minutes} seconds that Excel interpreted "
            "as minutes. Write the times in seconds",
        )
    return {
        cell: (3600 * hours + 60 * minutes + seconds) / (60 if is_shifted and not seconds else 1)
        for cell, (hours, minutes, seconds) in clock_times.items()
    }

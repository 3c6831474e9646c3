"""Normalise and parse the text of a sheet's cells: numbers, Booleans, eyes, ages and dates.

This module imports no scientific library.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta

from fundusflow.config.labels import DateOrder


def _index_spellings(**spellings: str) -> dict[str, str]:
    """Map each of the `|`-separated `spellings` to its keyword, which is the standard value."""
    return {word: value for value, words in spellings.items() for word in words.split("|")}


MISSING_VALUES = {
    *("", "na", "n/a", "n.a.", "#n/a", "nan", "null"),
    *("-", "--", "–", "—", "/", "?", "."),
}
BOOLEAN_SPELLINGS = _index_spellings(yes="yes|y|true|1|是|有", no="no|n|false|0|否|无|無")
SIDE_SPELLINGS = _index_spellings(
    R="r|od|re|right|right eye|rt|右|右眼", L="l|os|le|left|left eye|lt|左|左眼"
)
BILATERAL_SPELLINGS = {"ou", "b", "both", "both eyes", "bilateral", "双眼", "雙眼"}
SEX_SPELLINGS = _index_spellings(F="f|female|woman|w|女|女性", M="m|male|man|男|男性")
SPLIT_SPELLINGS = _index_spellings(
    train="train|training|train set|training set|训练|训练集",
    validation="validation|validation set|val|valid|dev|tuning|验证|验证集",
    test="test|testing|test set|testing set|holdout|测试|测试集",
)
MAX_AGE_YEARS = 125
DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
EXCEL_EPOCH = date(1899, 12, 30)
ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
TIME_OF_DAY_PATTERN = re.compile(
    r"[ t,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m|z|[+-]\d\d:?\d\d)?$"
)


class AmbiguousDateError(ValueError):
    """A cell does not determine one date. The exception's argument is the cell's text."""


def normalize_text(text: str) -> str:
    """Remove differences of case, spacing and character width from `text`."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_value(value: object) -> str:
    """Normalise a cell or a config value: "2.0" becomes "2", and a Boolean "yes" or "no"."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", normalize_text(str(value)))


def normalize_identifier(identifier: str) -> str:
    """Case-fold `identifier`, and strip leading zeros and a trailing ".0" ("P007" -> "p7").

    The result is the same whether or not Excel has converted the identifier to a number.
    """
    return re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"(?<=\d)[.,]0+$", "", normalize_text(identifier)))


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or holds a placeholder such as "n/a"."""
    return normalize_text(cell) in MISSING_VALUES


def parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma, or return None.

    "1,234" gives None, since its comma could also be a thousands separator.
    """
    text = normalize_text(cell).replace("−", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        return None
    is_number = re.fullmatch(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", text)
    return float(text.replace(",", ".")) if is_number else None


def parse_age(cell: str) -> float | None:
    """Parse an age in years, or return None. Anonymised exports censor ages as ">89" or "90+"."""
    text = re.sub(r"^[>≥]=? ?|\+$| ?(y|yrs?|years?( old)?|yo|岁|歲)$", "", normalize_text(cell))
    age = parse_number(text)
    return age if age is not None and 0 <= age <= MAX_AGE_YEARS else None


def parse_dates(cells: Iterable[str], date_order: DateOrder | None = None) -> dict[str, str]:
    """Return the ISO date of each cell that is a date.

    All `cells` share one order of day, month and year: `date_order`, or else the only order that
    is valid for every cell. Raises AmbiguousDateError if that does not determine a cell's date.
    """
    candidates_by_cell = {
        cell: candidates
        for cell in dict.fromkeys(cells)
        if (candidates := _parse_date_candidates(cell))
    }
    valid_orders = [
        order
        for order in DATE_ORDERS
        if all(order in candidates for candidates in candidates_by_cell.values())
    ]
    orders = [date_order] if date_order else valid_orders
    date_by_cell = {}
    for cell, candidates in candidates_by_cell.items():
        iso_dates = {candidates[order] for order in orders if order in candidates}
        if len(iso_dates) != 1:
            raise AmbiguousDateError(cell)
        date_by_cell[cell] = iso_dates.pop()
    return date_by_cell


def _parse_date_candidates(cell: str) -> dict[DateOrder, str]:
    """Return the ISO date of `cell` under each order in which it is a valid date."""
    text = TIME_OF_DAY_PATTERN.sub("", normalize_text(cell))
    if re.fullmatch(r"[345]\d{4}(\.\d+)?", text):  # an Excel serial date, 1982 to 2064
        return dict.fromkeys(DATE_ORDERS, (EXCEL_EPOCH + timedelta(int(text[:5]))).isoformat())
    text = re.sub(r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:\.0)?$", r"\1-\2-\3", text)
    tokens = re.findall(r"\d+|[a-z]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text))
    if len(tokens) != 3:
        return {}
    candidates: dict[DateOrder, str] = {}
    for order in DATE_ORDERS:
        day, month, year = (tokens[order.index(letter)] for letter in "dmy")
        if len(year) not in (2, 4) or len(day) > 2:
            continue
        # A two-digit year comes first only if the separators are dashes or Chinese characters.
        if order == "ymd" and re.match(r"\d\d[/.]", text):
            continue
        with suppress(ValueError):
            month_number = int(month) if month.isdigit() else MONTH_NAMES.index(month[:3]) + 1
            century = 0 if len(year) == 4 else 2000 if int(year) < 70 else 1900
            candidates[order] = date(century + int(year), month_number, int(day)).isoformat()
    has_month_name = not all(token.isdigit() for token in tokens)
    if has_month_name and len(candidates) > 1:
        candidates.pop("ymd", None)  # 05-Mar-21 is Excel's day-month-year format
    if candidates and (len(tokens[0]) == 4 or has_month_name):
        return dict.fromkeys(DATE_ORDERS, next(iter(candidates.values())))
    return candidates


def format_encoding_hint(texts: Iterable[str]) -> str:
    """Return a sentence about the `encoding` setting if any of `texts` is not ASCII.

    The bytes of a few Chinese characters are also valid in other encodings, and can be misdecoded.
    """
    is_ascii = all(text.isascii() for text in texts)
    return "" if is_ascii else " If the text is garbled, set `encoding`, such as gb18030 or big5."

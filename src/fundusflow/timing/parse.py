"""Select the fluorescein timer among a frame's lines of text.

The text may also hold dates, times of day and the timer of another dye.
"""

import re
from dataclasses import dataclass

TIME_PATTERN = re.compile(
    r"(?!(?:(?<=[/IJ])|(?<=[/IJ]:))\d:)"  # a 1 can be misread as these, and 14:22 is not 4:22
    r"(?<!\d)(?<!\d[:.,/-])(?:(\d{1,2}):)?(\d{1,2}):([0-5]\d)(?:[.,](\d{1,3})|(?![.:]))"
    r"(?:(?![\d°]|[:.,/-]\d)|(?<=\.\d\d)(?=\d\d°))"  # small text can lose the space before 55°
)
# This also matches a time with a missing or misread character.
LOOSE_TIME_PATTERN = re.compile(
    r"[/IJ]?[\d:.,]*\d[.,]?:[\d:.,]*|(?<![\d.,])\d{1,2}[.,]\d\d[.,]\d\d(?![\d.,])"
)
DATE_PATTERN = re.compile(
    r"(?<![\d:])\d{1,4}([/.-])(\d\d?|[A-Z]{3})\1\d{2,4}(?![\d:])|(?<![\d:.])(19|20)\d\d(?!\d)"
)
FLUORESCEIN, INDOCYANINE, NO_DYE = "fluorescein", "indocyanine green", "no dye"
DYE_LABELS = {  # in order of precedence: "FA&ICGA" is followed by the fluorescein time
    FLUORESCEIN: r"F?FAG?(?: ?[?/R8] ?(?:[I1]CGA?|IR))?|FL(?:UO[A-Z]*)?",
    INDOCYANINE: r"[I1L?]?CGA?|IA",
    NO_DYE: r"IR|[BF]?AF|RF|BR|RED.?FREE",
}
DYE_PATTERNS = {
    dye: re.compile(rf"(?<![A-Z])(?:{label})(?![A-Z])") for dye, label in DYE_LABELS.items()
}
# A clock in a clinic shows these hours, so 14:32 alone could be a time of day or a timer.
CLINIC_HOURS = range(6, 24)


@dataclass(frozen=True)
class TimeMatch:
    """A time in a frame's text. `start` and `stop` are character offsets in its line."""

    line_index: int
    start: int
    stop: int
    text: str
    seconds: float
    dye: str  # from the label before the time; empty without one
    could_be_clock: bool


@dataclass(frozen=True)
class TimerSelection:
    """A frame's timer, or else the `problem`. `dye` is the dye that the frame's text names."""

    timer: TimeMatch | None = None
    problem: str = ""
    dye: str = ""
    has_date: bool = False


def find_times(text: str, line_index: int = 0) -> list[TimeMatch]:
    """Find the times in one upper-case line, except those that are certainly a time of day."""
    times = []
    for match in TIME_PATTERN.finditer(text):
        hours, minutes, seconds, fraction = match.groups()
        prefix, suffix = text[: match.start()].rstrip(" :,?"), text[match.end() :]
        dye = _find_trailing_dye_label(prefix)
        is_labelled = bool(dye) or prefix.endswith("TIMER")
        could_be_clock = not (hours or fraction or is_labelled) and int(minutes) in CLINIC_HOURS
        is_clock = (
            re.match(r" ?[AP]\.?M\b", suffix)
            or (could_be_clock and DATE_PATTERN.search(text))
            or int(hours or 0) > (1 if fraction or is_labelled else 0)
        )
        if is_clock or (hours and int(minutes) > 59):
            continue
        whole_minute_seconds = 3600 * int(hours or 0) + 60 * int(minutes)
        total_seconds = round(whole_minute_seconds + float(f"{seconds}.{fraction or 0}"), 3)
        times.append(
            TimeMatch(line_index, *match.span(), match[0], total_seconds, dye, could_be_clock)
        )
    return times


def select_timer(lines: list[str], right_panel_offsets: list[int] | None = None) -> TimerSelection:
    """Select the fluorescein timer among all `lines` of a frame.

    For a frame of two panels, `right_panel_offsets` holds the character offset at which each line
    enters the right panel.
    """
    times = [time for line_index, text in enumerate(lines) for time in find_times(text, line_index)]
    named_dyes = [dye for dye, pattern in DYE_PATTERNS.items() if any(map(pattern.search, lines))]
    has_date = any(
        DATE_PATTERN.search(text) or "TIME" in re.findall("[A-Z]+", text) for text in lines
    )
    has_malformed_time = any(
        not TIME_PATTERN.search(token)
        for text in lines
        for token in LOOSE_TIME_PATTERN.findall(text)
        if ":" in token or not has_date
    )

    def is_in_right_panel(time: TimeMatch) -> bool:
        if right_panel_offsets is None:
            return False
        return time.start >= right_panel_offsets[time.line_index]

    candidates = [time for time in times if time.dye == FLUORESCEIN]
    if not candidates:
        candidates = [time for time in times if not time.dye]
        candidates = [time for time in candidates if not time.could_be_clock] or candidates
        candidates = [time for time in candidates if not is_in_right_panel(time)] or candidates
        # The malformed time may be the timer, and the candidate a clock or the other dye's timer.
        if has_malformed_time and (
            named_dyes or any(time.could_be_clock or is_in_right_panel(time) for time in candidates)
        ):
            return TimerSelection(problem="unclear timer")
        if INDOCYANINE in named_dyes and any(map(is_in_right_panel, candidates)):
            return TimerSelection(problem="unclear timer")
    if len({time.seconds for time in candidates}) > 1:
        return TimerSelection(problem="several timers")
    if not candidates:
        if has_malformed_time or (FLUORESCEIN in named_dyes and times):
            return TimerSelection(problem="unclear timer")
        return TimerSelection(problem="no timer", dye=next(iter(named_dyes), ""))

    timer = candidates[0]
    # Beside a fluorescein panel, a label of another dye belongs to the right panel.
    dye = timer.dye or ("" if right_panel_offsets is not None else next(iter(named_dyes), ""))
    left_panel_dyes = [time.dye for time in times if time.dye and not is_in_right_panel(time)]
    if timer.dye and is_in_right_panel(timer) and left_panel_dyes:
        dye = left_panel_dyes[0]
    elif dye in (INDOCYANINE, NO_DYE):
        return TimerSelection(problem="no timer", dye=dye)
    return TimerSelection(timer, dye=dye, has_date=has_date)


def _find_trailing_dye_label(text: str) -> str:
    """Return the dye whose label ends `text`, or an empty string."""
    for dye, pattern in DYE_PATTERNS.items():
        if any(match.end() == len(text) for match in pattern.finditer(text)):
            return dye
    return ""

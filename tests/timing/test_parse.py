"""Times in a frame's text, and in the cells of a sheet."""

import pytest

from fundusflow.timing.parse import INDOCYANINE, NO_DYE, select_timer
from fundusflow.timing.sheets import InvalidTimeError, parse_time_cells


@pytest.mark.parametrize(
    ("lines", "seconds"),
    [
        (["1:23"], 83),
        (["10:18.59"], 618.59),
        (["14/04/2008", "0:03:04.7"], 184.7),
        (["OD, FA 0:13.17 55° ART ?HS?"], 13.17),
        (["14.04.2008 14:32:10", "00:02:10"], 130),
        (["FA 3:42.7730° ?HS?"], 222.77),
        (["14:32", "0:45"], 45),
        (["14:32", "12:45.10"], 765.1),
        (["2:15 PM", "3:20"], 200),
        (["ICGA 2:00.00 30°", "FA 1:00.50 30°"], 60.5),
        (["FA?ICGA 0:35.12 55° 0:33.45 55°"], 35.12),
        (["12/03/2021 FA 14:32"], 872),
    ],
)
def test_select_timer_finds_fluorescein_time(lines, seconds):
    assert select_timer(lines).timer.seconds == seconds


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        (["14/04/2008"], "no timer"),
        (["14:32:10"], "no timer"),
        (["2021-03-12 09:41"], "no timer"),
        (["9:41 AM"], "no timer"),
        (["55° ART"], "no timer"),
        (["0:13.1755"], "unclear timer"),
        (["10:48."], "unclear timer"),
        (["1:75.20"], "unclear timer"),
        (["FA 0:1317", "ICGA 0:12.10"], "unclear timer"),
        (["14:32", "0:1317"], "unclear timer"),
        (["0:13.17", "1:20.00"], "several timers"),
    ],
)
def test_select_timer_rejects_other_and_malformed_text(lines, problem):
    selection = select_timer(lines)
    assert (selection.timer, selection.problem) == (None, problem)


def test_select_timer_reports_other_dyes():
    assert select_timer(["ICGA 1:02.33 55°"]).dye == INDOCYANINE
    assert select_timer(["ICG", "1:02.33"]).timer is None
    assert select_timer(["OD, IR 30° ART"]).dye == NO_DYE


def test_select_timer_prefers_left_panel():
    assert select_timer(["0:10.00", "0:20.00"], [7, 0]).timer.seconds == 10
    assert select_timer(["FA 0:1000", "1CCA 0:20.00"], [9, 0]).timer is None
    assert select_timer(["ICGA 0:10.00", "FA 0:20.00"], [12, 0]).dye == INDOCYANINE


@pytest.mark.parametrize(
    "cells",
    [
        ["13", "83", "1530"],
        ["0:13", "1:23", "25:30"],
        ["00:13.0", "01:23,0", "25:30.00"],
        ["0:00:13", "0:01:23", "0:25:30"],
        ["00:13:00", "01:23:00", "25:30:00"],  # the second row, as Excel stores it
        ["00:13:00", "01:23:00", "1900-01-01 01:30:00"],
        ["12:00:13 AM", "12:01:23 AM", "12:25:30 AM"],
        [str(seconds / 86_400) for seconds in (13, 83, 1530)],
        ["13 s", "1 min 23 s", "25'30\""],
        ["13秒", "1分23秒", "２５：３０"],
    ],
)
def test_parse_time_cells_accepts_each_format(cells):
    assert list(parse_time_cells([*cells, "", "n/a"]).values()) == [13, 83, 1530]


def test_parse_time_cells_takes_unit_from_header():
    assert parse_time_cells(["0.5", "2"], "Time (min)") == {"0.5": 30, "2": 120}
    assert parse_time_cells(["30"], "Time (min:sec)") == {"30": 30}


@pytest.mark.parametrize(
    "cells", [["00:13:00", "00:45:00"], ["late"], ["1,234"], ["22,5", "1.200"], ["1:75"]]
)
def test_parse_time_cells_rejects_ambiguous_cells(cells):
    with pytest.raises(InvalidTimeError):
        parse_time_cells(cells)


@pytest.mark.parametrize("line", ["/4:22.79", "OS, FA I0:49.78 30°", "0:/9:40.0", "/:2:09"])
def test_select_timer_rejects_misread_first_digit(line):
    assert select_timer([line]).problem == "unclear timer"

import csv
import io
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundusflow.cohort import grids, sheets
from fundusflow.cohort.cells import AmbiguousDateError, parse_dates
from fundusflow.cohort.sheets import load_sheet
from fundusflow.core.errors import UserError

HEADER = ["File", "Patient", "DR grade"]
CELLS = st.text('abcNA019 ,;.|\t"\n-_/é眼', max_size=8).map(str.strip)
TABLES = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8).map(
    lambda rows: [[f"img{index}.jpg", *row] for index, row in enumerate(rows)]
)


@pytest.fixture(scope="module")
def sheet_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("sheets")


def load_content(sheet_directory, content, expected_headers=HEADER, **options):
    path = sheet_directory / "grades.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_sheet(path, expected_headers, **options)


def build_workbook(**tabs):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in tabs.items():
        tab = workbook.create_sheet(name)
        for row in rows:
            tab.append(row)
    return workbook


def serialize_workbook(workbook):
    workbook.save(stream := io.BytesIO())
    return stream.getvalue()


def extract_table(sheet):
    return [list(row) for row in zip(*(sheet[name] for name in HEADER), strict=True)]


@st.composite
def add_formatting_noise(draw, table):
    """Return `table` with titles, gaps, margins, spaces and another case, and its row numbers."""
    convert_case = draw(st.sampled_from([str, str.upper, str.lower]))
    margin, space = [""] * draw(st.integers(0, 2)), draw(st.sampled_from(["", " ", "\xa0"]))
    rows = draw(st.sampled_from([[], [["Grades, 2024; final"]], [["Site", "A", "B", "C"], []]]))[:]
    row_numbers = []
    for row in [list(map(convert_case, HEADER)), *table]:
        rows += [[]] * draw(st.integers(0, 1))
        rows.append([*margin, *(f"{space}{cell}{space}" for cell in row), *margin])
        row_numbers.append(len(rows))
    return rows, row_numbers[1:]


@given(
    table=TABLES,
    data=st.data(),
    separator=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_text_export_round_trips(
    sheet_directory, table, data, separator, newline, quoting, encoding
):
    rows, row_numbers = data.draw(add_formatting_noise(table))
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting).writerows(rows)
    sheet = load_content(sheet_directory, text.getvalue().encode(encoding))
    assert extract_table(sheet) == table
    assert [row_number for _, row_number in sheet.row_locations] == row_numbers


@given(table=TABLES, data=st.data())
def test_workbook_round_trips(sheet_directory, table, data):
    rows, row_numbers = data.draw(add_formatting_noise(table))
    sheet = load_content(
        sheet_directory,
        serialize_workbook(build_workbook(Notes=[["Read me"], ["first"]], Data=rows)),
    )
    assert extract_table(sheet) == table
    assert [row_number for _, row_number in sheet.row_locations] == row_numbers


@given(content=st.binary(max_size=60), prefix=st.sampled_from([b"", b"PK\x03\x04", b"File,a\n"]))
def test_arbitrary_bytes_load_or_raise_user_error(sheet_directory, content, prefix):
    try:
        sheet = load_content(sheet_directory, prefix + content)
    except UserError as error:
        assert "grades.csv" in str(error)
    else:
        assert all(len(cells) == len(sheet) for cells in sheet.columns.values())


CHINESE_SHEET = "文件名,患者,眼别,分级\n1.jpg,张伟,右眼,轻度\n2.jpg,王芳,左眼,中度\n"


@pytest.mark.parametrize("repeat_count", [1, 200])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", CHINESE_SHEET),
        ("utf-8", CHINESE_SHEET),
        ("gbk", "File,Eye\n1.jpg,右\n2.jpg,左\n"),
        ("gbk", "File,Name,Grade\n1.jpg,李娜,2\n"),
        ("cp1252", "Datei,Patient,Qualität\n1.jpg,Müller,mäßig\n2.jpg,Jörg,gut\n"),
        ("cp1252", "Fichier,Patient,Sévérité\n1.jpg,Hélène,modérée\n"),
        ("cp1252", "File,Patient,Field\n1.jpg,José,45°\n2.jpg,Muñoz,30°\n"),
        ("cp1252", "File,Patient\n1.jpg,Müller\n"),
        ("cp1252", "File,Note\n1.jpg,patient’s eye – blurred\n"),
        ("utf-8", "File,Patient\n1.jpg,Müller\n"),
        ("utf-8", "File,Eye,Note\n1.jpg,OD,Baë Nömô-Moçdäsü\n2.jpg,OS,Severe\n"),
        ("utf-16-le", "File,Patient\n1.jpg,Müller\n"),
    ],
)
def test_windows_and_chinese_encodings_are_detected(sheet_directory, encoding, text, repeat_count):
    header, *rows = text.splitlines()
    sheet = load_content(
        sheet_directory, "\r\n".join([header, *rows * repeat_count]).encode(encoding), []
    )
    assert ",".join(sheet.columns) == header
    assert list(map(",".join, zip(*sheet.columns.values(), strict=True))) == rows * repeat_count


@pytest.mark.parametrize("row_count", [3, 300])
@pytest.mark.parametrize("word", ["左", "轻度", "王芳", "否", "男", "北京", "Ⅱ期", "45°"])
def test_single_chinese_word_is_decoded_correctly_or_rejected(sheet_directory, word, row_count):
    rows = "".join(f"img{index}.jpg,{100 + index},{index % 5},x\n" for index in range(row_count))
    content = f"File,Patient,DR grade,Site\nlast.jpg,99,0,{word}\n{rows}".encode("gbk")
    assert (
        len(load_content(sheet_directory, content)) == row_count + 1
    )  # the expected columns are ASCII
    assert load_content(sheet_directory, content, ["Site"], encoding="gb18030")["Site"][0] == word
    try:
        assert load_content(sheet_directory, content, ["Site"])["Site"][0] == word
    except UserError as error:
        assert "row 2, column 'Site'" in str(error) and "`encoding`" in str(error)


def test_encoding_option_overrides_detection(sheet_directory):
    sheet = load_content(
        sheet_directory, "Файл,Глаз\n1.jpg,правый\n".encode("cp1251"), [], encoding="cp1251"
    )
    assert sheet["глаз"] == ["правый"]


def test_summary_rows_and_repeated_headers_are_skipped(sheet_directory):
    header = "File;Patient;DR grade\r"
    text = f'sep=;\r{header}a;="007";1,0\r{header}b;NA;2,0\rTotal;;3\r'
    assert extract_table(load_content(sheet_directory, text)) == [
        ["a", "007", "1,0"],
        ["b", "NA", "2,0"],
    ]


def test_combining_accents_and_null_padding_are_normalized(sheet_directory):
    assert load_content(sheet_directory, "File,Patient\na,Jose\u0301\0\0\n")["Patient"] == ["José"]


def test_title_row_is_skipped_without_expected_headers(sheet_directory):
    sheet = load_content(sheet_directory, "Export,today\n\nA,B,C,D\nx,1,2,3\n", [])
    assert list(sheet.columns) == ["A", "B", "C", "D"]


def test_typed_excel_cells_are_converted_to_text(sheet_directory):
    cells = [123456789012, 2.0, 0.1 + 0.2, date(2024, 3, 1), datetime(2024, 3, 1, 9, 30)]
    cells += [time(0, 1, 30), timedelta(hours=25, minutes=30)]
    sheet = load_content(
        sheet_directory,
        serialize_workbook(build_workbook(A=[["File", "x"], *(["a", cell] for cell in cells)])),
    )
    assert sheet["x"] == [
        *("123456789012", "2", "0.3", "2024-03-01", "2024-03-01 09:30:00", "00:01:30", "25:30:00")
    ]


def test_merged_cell_applies_to_each_row(sheet_directory):
    workbook = build_workbook(A=[[], [None, *HEADER], [None, "a", "P1", 1], [None, "b", None, 2]])
    workbook["A"].merge_cells("C3:C4")
    assert load_content(sheet_directory, serialize_workbook(workbook))["Patient"] == ["P1", "P1"]


def test_two_matching_worksheets_require_the_worksheet_option(sheet_directory):
    content = serialize_workbook(
        build_workbook(Old=[HEADER, ["a", "P", 1]], New=[HEADER, ["a", "P", 2]])
    )
    with pytest.raises(UserError, match=r"\[Old\].*\[New\].*`worksheet`"):
        load_content(sheet_directory, content)
    assert load_content(sheet_directory, content, worksheet="new")["DR grade"] == ["2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('File,Patient\na,"P1\nb,P2\n', "row 2: a quotation mark"),
        ('File,Patient\na,"P1\nb,"P2"\nc,P3\n', "row 2: a quotation mark"),
        ("File,Patient,DR grade\na,P,1\nb,Doe, J,2\n", "row 3: there are more cells"),
        ("File,DR grade,dr grade\na,1,2\n", "two columns 'dr grade'"),
        ("File,Patient\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_malformed_sheet_is_rejected(sheet_directory, text, message):
    with pytest.raises(UserError, match=message):
        load_content(sheet_directory, text)


def test_distant_cell_is_rejected_before_the_workbook_is_loaded(sheet_directory):
    workbook = build_workbook(A=[HEADER, ["a", "P", 1]])
    workbook["A"]["XFD1048576"].number_format = "0"
    assert len(load_content(sheet_directory, serialize_workbook(workbook))) == 1
    workbook["A"]["XFD1048576"] = 1
    with pytest.raises(UserError, match="stray cell"):
        load_content(sheet_directory, serialize_workbook(workbook))


def test_size_limits_are_enforced(sheet_directory, monkeypatch):
    monkeypatch.setattr(grids, "MAX_ROWS", 300)
    with pytest.raises(UserError, match="more than 300 rows"):
        load_content(sheet_directory, "File,Patient\n" + "a,b\n" * 300)
    monkeypatch.setattr(grids, "MAX_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2 * 10**6)
    with pytest.raises(UserError, match="unpacks to over 1 MB"):
        load_content(sheet_directory, stream.getvalue())
    with (sheet_directory / "large.csv").open("wb") as file:
        file.truncate(sheets.MAX_SHEET_BYTES + 1)
    with pytest.raises(UserError, match="over 100 MB"):
        load_sheet(sheet_directory / "large.csv")


DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%y", "%B %d, %Y"]


@given(
    days=st.lists(st.dates(date(1990, 1, 1), date(2040, 1, 1)), min_size=1, max_size=4),
    date_format=st.sampled_from([*DATE_FORMATS, "%Y年%m月%d日", "%Y/%m/%d %H:%M", "%y-%m-%d"]),
)
def test_dates_parse_correctly_or_raise_as_ambiguous(days, date_format):
    expected = {day.strftime(date_format): day.isoformat() for day in days}
    try:
        assert parse_dates(expected) == expected
    except AmbiguousDateError:
        assert date_format == "%y-%m-%d" or all(day.day <= 12 for day in days)
        assert not date_format.startswith("%Y")


def test_opendocument_workbook_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>"
        for row in (["File", "Grade"], ["a.jpg", "Mild"])
    )
    with zipfile.ZipFile(tmp_path / "grades.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="S">{rows}</table:table>')
    assert load_sheet(tmp_path / "grades.ods")["Grade"] == ["Mild"]

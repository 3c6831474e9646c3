"""The writers of tables, figures and the report page, in the default style."""

import docx
import pandas as pd

from fundusflow.report.figures import create_figure
from fundusflow.report.page import read_section, render_report
from fundusflow.report.panels import ForestLayout
from fundusflow.report.tables import ReportText, Table, write_tables

MARKUP_TEXTS = ["=1+1", "<b>bold</b>", r"\input{x} 5% & $"]


def test_user_text_is_escaped_in_every_format(tmp_path):
    frame = pd.DataFrame({"site": MARKUP_TEXTS, "shift": [-1.5, 0.1234567891, 2]})
    table = Table("t", "Sites", frame, frame)
    write_tables([table], ReportText(MARKUP_TEXTS), tmp_path, synthetic=False)
    csv_table = pd.read_csv(tmp_path / "t.csv")
    assert csv_table["site"][0] == "'=1+1"
    assert csv_table["shift"].tolist() == frame["shift"].tolist()
    assert r"\textbackslash{}input\{x\} 5\% \& \$" in (tmp_path / "t.tex").read_text()
    [word_table] = docx.Document(tmp_path / "t.docx").tables
    assert [cell.text for cell in word_table.column_cells(0)] == ["site", *MARKUP_TEXTS]
    page = render_report([read_section("Study", tmp_path, None)])
    assert "<b>bold" not in page
    assert "&lt;b&gt;bold" in page


def test_backticks_become_escaped_code_spans(tmp_path):
    write_tables([], ReportText(warnings=["Set `<b>` or `a`, not `."]), tmp_path, synthetic=False)
    page = render_report([read_section("Study", tmp_path, None)])
    assert "Set <code>&lt;b&gt;</code> or <code>a</code>, not `." in page


def test_block_column_becomes_headings_except_in_csv(tmp_path):
    frame = pd.DataFrame({"Model": ["A", "A", "B"], "Level": list("xyx"), "n": [1, 2, 3]})
    table = Table("t", "Counts", frame, frame, block_column="Model")
    write_tables([table], ReportText(), tmp_path, synthetic=False)
    [word_table] = docx.Document(tmp_path / "t.docx").tables
    assert [cell.text for cell in word_table.column_cells(0)] == ["Level", "A", "x", "y", "B", "x"]
    assert r"\begin{tabular}{lr}" in (tmp_path / "t.tex").read_text()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "t.csv"), frame)


def test_wide_word_table_fits_each_number_in_its_column(tmp_path):
    interval_columns = {f"m{index}": "−0.146 (−0.250 to 0.479)" for index in range(8)}
    frame = pd.DataFrame({"n": ["1,200"]} | interval_columns)
    write_tables([Table("t", "Wide", frame, frame)], ReportText(), tmp_path, synthetic=False)
    document = docx.Document(tmp_path / "t.docx")
    widths, page = [column.width.pt for column in document.tables[0].columns], document.sections[0]
    assert widths[0] >= 5 * 5 + 2 * 5.4  # Arial's digits at 9 points, and Word's margins
    assert sum(widths) <= page.page_width.pt - page.left_margin.pt - page.right_margin.pt + 1


def test_long_table_uses_longtable_and_empty_table_has_header(tmp_path):
    frame = pd.DataFrame({"Feature": range(100), "Shift": 0.5})
    tables = [Table("long", "Long", frame, frame), Table("empty", "Empty", frame[:0], frame[:0])]
    write_tables(tables, ReportText(), tmp_path, synthetic=False)
    assert r"\begin{longtable}" in (tmp_path / "long.tex").read_text()
    assert len(docx.Document(tmp_path / "empty.docx").tables[0].rows) == 1


def test_page_orders_findings_before_warnings_and_tables(tmp_path):
    frame = pd.DataFrame({"n": [1]})
    text = ReportText(["A finding."], ["A warning."])
    write_tables([Table("t", "A title", frame, frame)], text, tmp_path, synthetic=True)
    page = render_report([read_section("Study", tmp_path, None)])
    offsets = list(map(page.index, ["Synthetic data", "A finding", "A warning", "A title"]))
    assert offsets == sorted(offsets)


def test_figure_width_rounds_up_to_journal_width():
    widths = [create_figure(width, 2)[0].get_figwidth() for width in (2.5, 3.5, 4.5, 7.1, 9)]
    assert widths == [3.5, 3.5, 5.5, 7.2, 7.2]


def test_forest_series_are_centred_on_their_label():
    labels, series = ["Network", "Network", "Baseline"], ["By image", "By eye", "By image"]
    table = pd.DataFrame({"heading": "", "label": labels, "series": series})
    image_y, eye_y, baseline_y = ForestLayout(table).get_y_positions(table)
    assert image_y == -eye_y < 0
    assert baseline_y == 1

"""Typesetting of a formatted table in LaTeX and in Word, with a journal's horizontal rules."""

import re
import textwrap
from pathlib import Path
from typing import Any

from docx import Document
from docx.enum.section import WD_ORIENT
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Emu, Inches, Pt
from docx.table import _Cell

from fundusflow.core.records import Record

NUMERIC_CELL_PATTERN = re.compile(r"[<>≤≥+−-]?\d[\d,.]*%?(?: \(.*\)| to −?[\d,.]+)?|NA|")
# Each word is a character, followed by the name of its LaTeX macro.
GREEK_MACROS = "αalpha βbeta δdelta ΔDelta κkappa λlambda μmu µmu ρrho σsigma τtau φphi χchi"
SYMBOL_MACROS = "±pm ×times ≥geq ≤leq ≈approx →rightarrow ·cdot ∞infty ●bullet"
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"−": "$-$", "–": "--", "²": "$^2$", "°": r"$^\circ$"}
    | {entry[0]: f"$\\{entry[1:]}$" for entry in f"{GREEK_MACROS} {SYMBOL_MACROS}".split()}
)
MAX_ROWS_PER_PAGE = 45
MAX_PORTRAIT_CHARACTERS = 105  # across a portrait page at 9 points
MAX_CELL_CHARACTERS = 45
WORD_CHARACTER_WIDTH = Pt(5.8)  # a digit of a wide font
WORD_CELL_PADDING = Pt(12)  # both margins
# In points: the line width of LaTeX's article class, and a character's width at each font size.
LATEX_PORTRAIT_WIDTH, LATEX_LANDSCAPE_WIDTH = 345, 550
LATEX_CHARACTER_WIDTHS = {"small": 4.7, "scriptsize": 4.1, "tiny": 3.4}


class FormattedTable(Record):
    """A table whose cells are all text."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]  # a row shorter than the header is the heading of a block
    note: str

    @property
    def columns(self) -> list[list[str]]:
        """The cells of each column, without the block headings."""
        body_rows = [row for row in self.rows if len(row) == len(self.header)]
        return [[row[index] for row in body_rows] for index in range(len(self.header))]

    @property
    def numeric_mask(self) -> list[bool]:
        """Whether each column is numeric, and so right-aligned. The first names the rows."""
        return [
            index > 0 and all(map(NUMERIC_CELL_PATTERN.fullmatch, cells))
            for index, cells in enumerate(self.columns)
        ]

    @property
    def column_widths(self) -> list[int]:
        """Each column's width in characters. Headers and long text may wrap; numbers may not."""
        return [
            min(max(map(len, [*cells, *name.split(), name[:12]])), MAX_CELL_CHARACTERS)
            for name, cells in zip(self.header, self.columns, strict=True)
        ]


def format_latex(table: FormattedTable) -> str:
    """Return `table` as a float that fits the line width or, if it is long, as a `longtable`."""
    alignments = ["r" if is_numeric else "l" for is_numeric in table.numeric_mask]
    column_spec = "".join(
        "p{6cm}"
        if any(len(cell) > MAX_CELL_CHARACTERS and " " in cell for cell in cells)
        else alignment
        for alignment, cells in zip(alignments, table.columns, strict=True)
    )
    header_cells = [
        rf"\shortstack[{alignment}]{{"
        + r"\\".join(map(_escape_latex, textwrap.wrap(name, max(width, 1))))
        + "}"
        for name, alignment, width in zip(
            table.header, alignments, table.column_widths, strict=True
        )
    ]
    header = [r"\toprule", " & ".join(header_cells) + r" \\", r"\midrule"]
    body = [_format_latex_row(row, len(alignments)) for row in table.rows]
    label = re.sub(r"[^\w-]", "", table.name, flags=re.ASCII)
    caption = rf"\caption{{{_escape_latex(table.title)}}}\label{{tab:{label}}}"
    note = rf"\par\smallskip{{\footnotesize\raggedright {_escape_latex(table.note)}\par}}"
    if len(body) > MAX_ROWS_PER_PAGE:
        font_size, is_landscape = _fit_longtable(table)
        lines = [rf"{{\{font_size}\setlength{{\tabcolsep}}{{3pt}}"]
        lines += [rf"\begin{{longtable}}{{{column_spec}}}", caption + r"\\", *header]
        lines += [r"\endfirsthead", *header, r"\endhead", *body]
        lines += [r"\bottomrule\end{longtable}}", note]
        if is_landscape:
            lines = [r"\begin{landscape}", *lines, r"\end{landscape}"]
    else:
        lines = [r"\begin{table}\centering\small", caption]
        lines += [r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.8\textheight}"]
        lines += [rf"\begin{{tabular}}{{{column_spec}}}", *header, *body, r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{adjustbox}", note, r"\end{table}"]
    return "\n".join([r"% Needs \usepackage{booktabs,adjustbox,longtable,pdflscape}", *lines, ""])


def _format_latex_row(row: list[str], column_count: int) -> str:
    if len(row) == column_count:
        return " & ".join(map(_escape_latex, row)) + r" \\"
    heading = _escape_latex(row[0])
    return rf"\addlinespace\multicolumn{{{column_count}}}{{l}}{{\textit{{{heading}}}}} \\"


def _fit_longtable(table: FormattedTable) -> tuple[str, bool]:
    """Return the largest LaTeX font size at which `table` fits, and whether it needs landscape."""
    padding, character_count = 6 * len(table.header), sum(table.column_widths)
    table_widths = {
        font_size: padding + character_width * character_count
        for font_size, character_width in LATEX_CHARACTER_WIDTHS.items()
    }
    is_landscape = table_widths["scriptsize"] > LATEX_PORTRAIT_WIDTH
    line_width = LATEX_LANDSCAPE_WIDTH if is_landscape else LATEX_PORTRAIT_WIDTH
    fitting_sizes = (size for size, width in table_widths.items() if width <= line_width)
    return next(fitting_sizes, "tiny"), is_landscape


def _escape_latex(text: str) -> str:
    return text.translate(LATEX_ESCAPES)


def write_word(table: FormattedTable, path: Path, font: str) -> None:
    """Write `table` as a Word file. Its header repeats on each page; a wide table is landscape."""
    document = Document()
    document.core_properties.author = document.core_properties.comments = ""
    normal_style: Any = document.styles["Normal"]
    normal_style.font.name, normal_style.font.size = font, Pt(9)
    paragraph_format = normal_style.paragraph_format
    paragraph_format.space_before = paragraph_format.space_after = Pt(1.5)
    paragraph_format.line_spacing = 1
    page: Any = document.sections[0]
    page.left_margin = page.right_margin = Inches(0.75)
    if sum(table.column_widths) + 3 * len(table.header) > MAX_PORTRAIT_CHARACTERS:
        page.orientation = WD_ORIENT.LANDSCAPE
        page.page_width, page.page_height = page.page_height, page.page_width
    document.add_paragraph().add_run(table.title).bold = True
    word_table = document.add_table(0, len(table.header))
    word_table.autofit = False
    line_width = page.page_width - page.left_margin - page.right_margin
    widths = _compute_word_widths(table, line_width)
    for column, width in zip(word_table.columns, widths, strict=True):
        column.width = Emu(width)
    numeric_mask = table.numeric_mask
    for row_index, texts in enumerate([table.header, *table.rows]):
        row = word_table.add_row()
        cells = row.cells
        if len(texts) < len(cells):
            cells[0].merge(cells[-1]).paragraphs[0].add_run(texts[0]).italic = True
            continue
        for cell, text, is_numeric in zip(cells, texts, numeric_mask, strict=True):
            paragraph = cell.paragraphs[0]
            run = paragraph.add_run(text)
            if is_numeric:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
            if row_index == 0:
                run.bold = True
                _set_borders(cell, top=8, bottom=4)
            elif row_index == len(table.rows):
                _set_borders(cell, bottom=8)
        if row_index == 0:
            row._tr.get_or_add_trPr().append(parse_xml(f"<w:tblHeader {nsdecls('w')}/>"))
    document.add_paragraph(table.note)
    document.save(str(path))


def _compute_word_widths(table: FormattedTable, line_width: int) -> list[int]:
    """Divide `line_width` between the columns, in English Metric Units.

    Word breaks any word that exceeds its cell, even a number, so each column first gets the width
    of its longest word.
    """
    min_widths = []
    for name, cells in zip(table.header, table.columns, strict=True):
        max_word_length = max(map(len, " ".join([name, *cells]).split()), default=0)
        character_count = min(max_word_length, MAX_CELL_CHARACTERS)
        min_widths.append(WORD_CELL_PADDING + WORD_CHARACTER_WIDTH * character_count)
    free_width, scale = max(0, line_width - sum(min_widths)), min(1, line_width / sum(min_widths))
    deficits = [
        max(WORD_CELL_PADDING + WORD_CHARACTER_WIDTH * width - min_width, WORD_CHARACTER_WIDTH)
        for width, min_width in zip(table.column_widths, min_widths, strict=True)
    ]
    return [
        int(scale * min_width + free_width * deficit / sum(deficits))
        for min_width, deficit in zip(min_widths, deficits, strict=True)
    ]


def _set_borders(cell: _Cell, **width_by_edge: int) -> None:
    """Set a cell's borders, in eighths of a point. python-docx has no API for this."""
    edges = "".join(
        f'<w:{edge} w:val="single" w:sz="{width}"/>' for edge, width in width_by_edge.items()
    )
    borders = parse_xml(f"<w:tcBorders {nsdecls('w')}>{edges}</w:tcBorders>")
    cell._tc.get_or_add_tcPr().append(borders)

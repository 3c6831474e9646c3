"""The config's `style`, as it applies to tables and figures."""

import re

import docx
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fundusflow.config.project import StyleConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file, read_json
from fundusflow.project.loading import resolve_config
from fundusflow.report.figures import Plot, create_figure, write_figures
from fundusflow.report.panels import draw_confusion_matrix
from fundusflow.report.rendering import (
    DEFAULT_PALETTE,
    apply_labels,
    get_palette,
    get_style,
    read_rendered_hashes,
    render_directory,
    use_style,
)
from fundusflow.report.tables import ReportText, Table, write_tables

CLASSES = ["No DR", "NPDR", "PDR"]


def test_default_style_applies_outside_a_context():
    with use_style(StyleConfig(colours=["#123456", DEFAULT_PALETTE[1].lower()])):
        assert get_palette() == ["#123456", *DEFAULT_PALETTE[1::-1], *DEFAULT_PALETTE[2:]]
    assert get_style() == StyleConfig()
    assert get_palette() == list(DEFAULT_PALETTE)


def test_render_directory_records_hashes_before_later_edits(tmp_path):
    path = tmp_path / "tables" / "a.csv"
    with render_directory(StyleConfig(dpi=100), path.parent):
        path.write_text(str(get_style().dpi))
    assert path.read_text() == "100"
    expected_hashes = {path: hash_file(path)}
    path.write_text("edited")
    path.with_name("notes.txt").touch()
    assert read_rendered_hashes(path.parent) == expected_hashes


def test_labels_replace_whole_phrases_once():
    labels = {"PDR": "NPDR", "NPDR": r"\1 PDR", "Mild NPDR": "Mild disease"}
    with use_style(StyleConfig(labels=labels)):
        assert apply_labels("PDR, NPDR, PPDR, Mild NPDR") == r"NPDR, \1 PDR, PPDR, Mild disease"
        assert apply_labels("Mild\nNPDR") == "Mild\ndisease"


def test_figure_applies_font_colours_labels_and_formats(tmp_path):
    style = StyleConfig(
        font="DejaVu Serif",
        font_size=10,
        colours=["#123456"],
        dpi=100,
        labels={"PDR": "Late", "Late": "Twice"},
        formats=["svg", "tiff"],
    )
    with use_style(style):
        figure, [axes] = create_figure(5.5, 2, 1, 2, sharex=True)
        for axis in axes:
            axis.bar(CLASSES, [1, 2, 3], color=get_palette()[0])
        axes[0].set_title("With PDR")
        write_figures([Plot("f", "Of PDR", "", figure)], tmp_path, synthetic=False)
    assert {path.suffix for path in tmp_path.glob("f.*")} == {".png", ".svg", ".tiff"}
    svg = (tmp_path / "f.svg").read_text()
    svg_texts = re.findall(r">([A-Z][\w ]+)</text>", svg)
    assert sorted(svg_texts) == sorted(["With Late", *2 * ["No DR", "NPDR", "Late"]])
    assert re.search(r"10px[^>]*'DejaVu Serif'[^>]*>With Late", svg)
    assert re.search(r"8\.75px[^>]*>NPDR", svg)
    with Image.open(tmp_path / "f.tiff") as tiff:
        assert (tiff.mode, tiff.size, tiff.info["dpi"]) == ("RGB", (550, 200), (100, 100))
        assert (np.asarray(tiff) == (0x12, 0x34, 0x56)).all(axis=2).mean() > 0.1
    assert read_json(tmp_path / "index.json")["figures"][0]["title"] == "Of Late"


def test_missing_font_raises_with_suggestion():
    style = StyleConfig(font="DejaVu Serfi")
    with use_style(style), pytest.raises(UserError, match="Did you mean 'DejaVu Serif'"):
        create_figure(2, 2)


def test_class_order_permutes_confusion_counts_with_labels():
    with use_style(StyleConfig(class_order=["PDR", "No DR", "NPDR"])):
        _, [[axis]] = create_figure(2, 2)
        draw_confusion_matrix(axis, np.arange(9).reshape(3, 3), CLASSES, CLASSES)
    assert [tick.get_text() for tick in axis.get_xticklabels()] == ["PDR", "No DR", "NPDR"]
    assert "".join(text.get_text() for text in axis.texts) == "867201534"


def test_class_order_permutes_table_cells_with_labels(tmp_path):
    style = StyleConfig(class_order=["PDR", "No DR"], labels={"PDR": "Late"}, table_font="Arial")
    lines = ["A,No DR,1,2", ",,3,4", ",PDR,5,6", ",Total,7,8", "B,No DR,9,10", ",PDR,11,12"]
    columns = ["Model", "True", "No DR", "PDR"]
    frame = pd.DataFrame([line.split(",") for line in lines], columns=columns)
    with use_style(style):
        text = ReportText(["Of PDR."])
        write_tables([Table("t", "T", frame, frame)], text, tmp_path, synthetic=False)
    document = docx.Document(tmp_path / "t.docx")
    assert [",".join(cell.text for cell in row.cells) for row in document.tables[0].rows] == [
        "Model,True,Late,No DR",
        *("A,Late,6,5", ",No DR,2,1", ",,4,3", ",Total,8,7", "B,Late,12,11", ",No DR,10,9"),
    ]
    assert document.styles["Normal"].font.name == "Arial"
    assert read_json(tmp_path / "index.json")["findings"] == ["Of Late."]
    assert (tmp_path / "t.csv").read_text().splitlines()[1:] == lines


@pytest.mark.parametrize(
    ("style", "message"),
    [
        ({"class_order": ["Mild NPD"]}, "Did you mean 'Mild NPDR'"),
        ({"labels": {"1": "Mild"}}, "could alter numbers"),
        ({"colors": []}, "Did you mean 'colours'"),
        ({"colours": ["blue"]}, "#1B9E77"),
        ({"formats": ["tif"]}, "Did you mean 'tiff'"),
    ],
)
def test_invalid_style_is_rejected_on_load(tmp_path, style, message):
    config = {"cohorts": {"c": {"images": ".", "layout": "idrid"}}, "style": style}
    with pytest.raises(UserError, match=message):
        resolve_config(config, tmp_path / "config.yaml")

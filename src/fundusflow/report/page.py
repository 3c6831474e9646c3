"""`report.html`, a single offline page, and the `index.json` files from which it is assembled."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape

from fundusflow import __version__
from fundusflow.core.files import write_atomically
from fundusflow.core.records import Record, read_record
from fundusflow.report.formatting import format_list

INDEX_NAME = "index.json"

# By environment: the start of its sentence, and the printed name of each package to cite.
CITED_PACKAGES = {
    "analysis": (
        "Images, statistics and figures were handled with",
        {"python": "Python", "numpy": "NumPy", "pandas": "pandas", "scipy": "SciPy"}
        | {"scikit-learn": "scikit-learn", "py-opencv": "OpenCV", "matplotlib": "Matplotlib"},
    ),
    "torch": ("Networks ran in", {"torch": "PyTorch", "timm": "timm"}),
    "r": ("Models in R were fitted with", {"r-base": "R"}),
    "pyfeats": ("Features were measured with", {"pyfeats": "pyfeats"}),
    "pyradiomics": ("Features were measured with", {"pyradiomics": "PyRadiomics"}),
}


class OptionalPackage(NamedTuple):
    """A package that is always installed, and is cited only if the methods contain `keyword`."""

    name: str
    printed_name: str
    keyword: str


OPTIONAL_PACKAGES = {
    "analysis": [OptionalPackage("tesseract", "Tesseract", "timer")],
    "r": [
        OptionalPackage("r-glmmtmb", "glmmTMB", "glmmTMB"),
        OptionalPackage("r-emmeans", "emmeans", "glmmTMB"),
        OptionalPackage("r-glmnet", "glmnet", "LASSO"),
    ],
}


class TableEntry(Record):
    """A styled table in `tables/index.json`."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str
    numeric: list[bool]  # by column
    supplementary: bool


class TableIndex(Record):
    """The content of `tables/index.json`."""

    tables: list[TableEntry]
    synthetic: bool
    findings: list[str]
    warnings: list[str]
    methods: list[str]


class FigureEntry(Record):
    """A figure in `figures/index.json`."""

    name: str
    title: str
    caption: str
    inches: float  # its width
    supplementary: bool


class FigureIndex(Record):
    """The content of `figures/index.json`."""

    figures: list[FigureEntry]


class EmbeddedFigure(FigureEntry):
    """A figure with its image."""

    png: str  # Base64


class SectionContent(TableIndex):
    """All that the page shows about one cohort or study."""

    title: str
    figures: list[EmbeddedFigure]


def read_section(
    title: str, tables_directory: Path, figures_directory: Path | None
) -> SectionContent:
    """Read the output of `write_tables` and `write_figures` as one section of the page."""
    figures = []
    if figures_directory:
        for entry in read_record(FigureIndex, figures_directory / INDEX_NAME).figures:
            png = base64.b64encode((figures_directory / f"{entry.name}.png").read_bytes()).decode()
            figures.append(EmbeddedFigure(**vars(entry), png=png))
    table_index = read_record(TableIndex, tables_directory / INDEX_NAME)
    return SectionContent(**vars(table_index), title=title, figures=figures)


def write_report_page(
    sections: Sequence[SectionContent],
    packages: Mapping[str, Mapping[str, str]],
    version: str,
    path: Path,
) -> None:
    """Write the page to `path`. `packages` and `version` describe the run that was computed."""
    methods = " ".join(sentence for section in sections for sentence in section.methods)
    page = render_report(sections, describe_software(packages, version, methods))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def render_report(sections: Sequence[SectionContent], software: Sequence[str] = ()) -> str:
    """Return the page's HTML. `software` has the methods sentences on package versions."""
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["format_code_spans"] = _format_code_spans
    template = environment.from_string(Path(__file__).with_suffix(".j2").read_text("utf-8"))
    return template.render(sections=sections, software=software, version=__version__)


def describe_software(
    packages: Mapping[str, Mapping[str, str]], version: str, methods: str
) -> list[str]:
    """Return the methods sentences on software, from each environment's installed `packages`."""
    snakemake_version = packages["driver"]["snakemake"]
    sentences = [f"The analysis ran in fundusflow {version}, under Snakemake {snakemake_version}."]
    for environment, versions in packages.items():
        base_name = environment.partition("-")[0]
        sentence_start, printed_names = CITED_PACKAGES.get(base_name, ("", {}))
        printed_names = printed_names | {
            package.name: package.printed_name
            for package in OPTIONAL_PACKAGES.get(base_name, [])
            if package.keyword in methods
        }
        citations = [
            f"{printed_name} {versions[name]}"
            for name, printed_name in printed_names.items()
            if name in versions
        ]
        if citations:
            sentences.append(f"{sentence_start} {format_list(citations)}.")
    return sentences


def _format_code_spans(sentence: str) -> Markup:
    """Escape `sentence`, and convert its backticked config keys and commands to `<code>`."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))

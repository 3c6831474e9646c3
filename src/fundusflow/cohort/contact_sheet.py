"""A contact sheet of retina masks, rendered from the thumbnails that the scan stored."""

import json

import cv2
import numpy as np
import pandas as pd

from fundusflow.core.tables import INTEGER, NUMBER, TEXT, TableSchema
from fundusflow.imaging.retina import Box, RetinaGeometry
from fundusflow.imaging.scan import THUMBNAIL_SIDE, decode_thumbnail
from fundusflow.report.figures import DOUBLE_COLUMN, Plot, create_figure

COLUMN_COUNT, MAX_TILES = 6, 24
MAX_TITLE_LENGTH = 28
BACKGROUND_COLOUR, OUTLINE_COLOUR = (200, 205, 210), (0, 200, 140)
TEXT_COLOUR, REDACTION_COLOUR = (230, 159, 0), (86, 180, 233)

# Private. One row per tile.
MASK_EXAMPLES = TableSchema(
    {
        "image": TEXT,
        "width": INTEGER,
        "height": INTEGER,
        "field": TEXT,
        "retina_fraction": NUMBER,  # of the frame's area
        "thumbnail": TEXT,
        "redaction_boxes": TEXT,  # as JSON
    }
)


def select_example_images(images: pd.DataFrame) -> pd.DataFrame:
    """Select up to MAX_TILES images, sorted by a new column, `retina_fraction`.

    Those most likely to show a fault have priority: extreme masks, the most text, and each size.
    """
    images = images.sort_values("image_id")
    geometries = [RetinaGeometry.from_json(text) for text in images["field"]]
    areas = [cv2.contourArea(np.array(geometry.outline, np.int32)) for geometry in geometries]
    images = images.assign(
        retina_fraction=np.array(areas) / (images["width"] * images["height"]),
        text_box_count=[len(geometry.text_boxes) for geometry in geometries],
    )
    candidates = [
        images.nsmallest(4, "retina_fraction"),
        images.nlargest(4, "retina_fraction"),
        images.nlargest(3, "text_box_count"),
        images.drop_duplicates(["width", "height"]).head(7),
        images.head(MAX_TILES),
    ]
    examples = pd.concat(candidates).drop_duplicates("image_id").head(MAX_TILES)
    return examples.sort_values("retina_fraction")


def build_contact_sheet(examples: pd.DataFrame, *, private: bool) -> Plot:
    """Build the sheet for the MASK_EXAMPLES table, showing only the pixels that a model receives.

    With `private`, it shows whole frames under their file names instead.
    """
    row_count = -(-len(examples) // COLUMN_COUNT)
    height = row_count * (DOUBLE_COLUMN / COLUMN_COUNT + 0.1) + 0.15
    figure, axes = create_figure(DOUBLE_COLUMN, height, row_count, COLUMN_COUNT)
    for axis in axes.flat:
        axis.set_axis_off()
    for axis, example in zip(axes.flat, examples.itertuples(), strict=False):
        frame = decode_thumbnail(example.thumbnail)
        geometry = RetinaGeometry.from_json(example.field)
        tile = _render_tile(frame, geometry, json.loads(example.redaction_boxes), private)
        axis.imshow(tile, interpolation="none")
        if not private:
            title = f"{example.width} × {example.height}, {example.retina_fraction:.0%} retina"
        elif len(title := example.image) > MAX_TITLE_LENGTH:
            title = f"…{title[1 - MAX_TITLE_LENGTH :]}"
        axis.set_title(title, loc="center", size=5, weight="normal", pad=2)
    caption = (
        "The smallest and largest masks, the frames with the most text, one of each size, and "
        "others at random. Grey is masked as background, and orange as burned-in text. Blue may be "
        "text, and is redacted in figures only."
    )
    return Plot("masks", "Retina masks", caption, figure, supplementary=True)


def _render_tile(
    frame: np.ndarray, geometry: RetinaGeometry, redaction_boxes: list[Box], private: bool
) -> np.ndarray:
    scale = THUMBNAIL_SIDE / max(frame.shape[:2])
    frame = cv2.resize(frame, None, fx=2 * scale, fy=2 * scale)
    outline_geometry = RetinaGeometry(geometry.width, geometry.height, geometry.outline, [])
    retina_mask = outline_geometry.build_mask(frame.shape)
    text_mask = geometry.fill_boxes(np.zeros_like(retina_mask), geometry.text_boxes, 255)
    if private:
        for mask, colour in ((retina_mask, OUTLINE_COLOUR), (text_mask, TEXT_COLOUR)):
            contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            cv2.drawContours(frame, contours, -1, colour, 2)
    else:
        geometry.fill_boxes(frame, redaction_boxes, REDACTION_COLOUR)
        frame[retina_mask == 0] = BACKGROUND_COLOUR
        frame[text_mask > 0] = TEXT_COLOUR
    tile = np.full((2 * THUMBNAIL_SIDE, 2 * THUMBNAIL_SIDE, 3), 255, np.uint8)
    top, left = (np.array(tile.shape[:2]) - frame.shape[:2]) // 2
    tile[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
    return tile

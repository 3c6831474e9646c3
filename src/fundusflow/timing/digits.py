"""The digit network: a small convolutional network that transcribes one line of burned-in text.

Tesseract was trained on scanned books. It reads a slashed zero as a 6 or an 8, and drops the
punctuation of a 9-pixel timer, in every rendering. This network was trained on synthetic screen
text (`scripts/train_digit_reader.py`), so the two readers make different errors.
"""

import re
import string
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from fundusflow.imaging.convolution import run_network
from fundusflow.imaging.text_detection import LINE_EXTENSION, TextLine

CHECKPOINT_PATH = Path(__file__).with_name("digits-3.npz")
BLANK_SYMBOL, UNKNOWN_SYMBOL = "_", "?"
ALPHABET = f"{BLANK_SYMBOL} {string.digits}:./-,°{string.ascii_uppercase}{UNKNOWN_SYMBOL}"
# In pixels of the network's input.
INPUT_HEIGHT, DIGIT_HEIGHT, OUTPUT_STRIDE = 20, 11, 2
# Channels, kernel, stride and padding. The last layer gives a logit for each symbol.
LAYERS = (
    (16, (3, 3), (1, 1), (1, 1)),
    (32, (4, 4), (2, 2), (1, 1)),
    (40, (4, 3), (2, 1), (1, 1)),
    (96, (5, 3), (1, 1), (0, 1)),
    (96, (1, 5), (1, 1), (0, 2)),
    (96, (1, 5), (1, 1), (0, 2)),
    (len(ALPHABET), (1, 1), (1, 1), (0, 0)),
)


@dataclass(frozen=True)
class Transcript:
    """A line's text in upper case, with the network's output."""

    text: str
    output_indices: np.ndarray  # the output at which each character begins
    probabilities: np.ndarray  # shape (output_count, len(ALPHABET))
    left: float  # the x coordinate of the first output, in frame pixels
    pitch: float  # frame pixels from one output to the next

    def get_centre_x(self, character_index: int) -> float:
        """Return the approximate x coordinate of a character's centre, in frame pixels."""
        return float(self.left + (self.output_indices[character_index] + 0.5) * self.pitch)

    def get_column_range(self, start: int, stop: int) -> tuple[int, int]:
        """Return the frame columns that hold `text[start:stop]` and no neighbouring character."""
        margin = 0.9 * DIGIT_HEIGHT * self.pitch / OUTPUT_STRIDE
        first_x, last_x = self.get_centre_x(start), self.get_centre_x(stop - 1)
        left, right = first_x - margin, last_x + margin
        if prefix := self.text[:start].rstrip():
            left = max(left, (self.get_centre_x(len(prefix) - 1) + first_x) / 2)
        if suffix := self.text[stop:].lstrip():
            right = min(right, (last_x + self.get_centre_x(len(self.text) - len(suffix))) / 2)
        return round(left), max(round(right), round(left) + 2, 2)

    def compute_probability(self, start: int, stop: int, text: str) -> float:
        """Return the probability that characters `start:stop` and the adjacent gaps spell `text`.

        This is the CTC forward algorithm (Graves et al. 2006). It sums over alignments, so the
        probability also falls when a punctuation mark or a digit may have been missed.
        """
        indices = self.output_indices
        prefix, suffix = self.text[:start].rstrip(), self.text[stop:].lstrip()
        first_output = indices[len(prefix) - 1] + 3 if prefix else 0
        end_output = (
            indices[len(self.text) - len(suffix)] - 1 if suffix else len(self.probabilities)
        )
        probabilities = self.probabilities[
            min(first_output, indices[start]) : max(end_output, indices[stop - 1] + 1)
        ]
        padded_text = BLANK_SYMBOL + BLANK_SYMBOL.join(text) + BLANK_SYMBOL
        states = np.array([ALPHABET.index(symbol) for symbol in padded_text])
        # A space counts as a blank here.
        emissions = probabilities[:, states] + probabilities[:, 1:2] * (states == 0)
        can_skip = states[2:] != states[:-2]
        transitions = np.eye(len(states)) + np.eye(len(states), k=1) + np.diag(can_skip, 2)
        forward_probabilities = np.eye(len(states))[0]
        for emission in emissions:
            forward_probabilities = (forward_probabilities @ transitions) * emission
        return float(forward_probabilities[-2:].sum())


def transcribe_line(
    grey: np.ndarray, line: TextLine, zoom: float = 1.0, stretch: float = 1.0, gamma: float = 1.0
) -> Transcript:
    """Transcribe `line`, including a margin in which text detection may have missed a digit.

    `stretch` scales the width alone. A `gamma` above 1 dims the vessels behind the text.
    """
    scale = zoom * DIGIT_HEIGHT / line.height
    margin = LINE_EXTENSION * line.height
    left = line.left - margin
    input_width = OUTPUT_STRIDE * round((line.width + 2 * margin) * scale * stretch / OUTPUT_STRIDE)
    line_image = extract_line_image(grey, line, left, input_width, scale, stretch, gamma)
    probabilities = _predict_probabilities(line_image)
    symbols = probabilities.argmax(axis=1)
    output_indices = np.flatnonzero((symbols != 0) & (symbols != np.r_[0, symbols[:-1]]))
    text = "".join(ALPHABET[symbol] for symbol in symbols[output_indices])
    return Transcript(text, output_indices, probabilities, left, OUTPUT_STRIDE / (scale * stretch))


def extract_line_image(
    grey: np.ndarray,
    line: TextLine,
    left: float,
    input_width: int,
    scale: float,
    stretch: float = 1.0,
    gamma: float = 1.0,
) -> np.ndarray:
    """Return the network's input, of shape (INPUT_HEIGHT, input_width), from frame column `left`.

    The background is normalised to about 0, and the text to about 1.
    """
    top = (line.top + line.bottom - INPUT_HEIGHT / scale) / 2
    x, y = max(0, int(left) - 2), max(0, int(top) - 2)
    window = grey[
        y : int(top + INPUT_HEIGHT / scale) + 3, x : int(left + input_width / scale / stretch) + 3
    ]
    levels = np.sort(grey[line.top : line.bottom, line.left : line.right], axis=None)
    levels = levels if line.is_light else levels[::-1]
    background_level = float(levels[len(levels) // 5])
    text_level = float(levels[-1 - len(levels) // 50])
    image = (window.astype(np.float32) - background_level) / ((text_level - background_level) or 1)
    if gamma != 1:
        image = image.clip(0) ** gamma
    if scale < 0.8:
        image = cv2.GaussianBlur(image, (0, 0), 0.35 / scale)
    x_scale = scale * stretch
    transform = [
        [x_scale, 0, (x - left + 0.5) * x_scale - 0.5],
        [0, scale, (y - top + 0.5) * scale - 0.5],
    ]
    input_size = (input_width, INPUT_HEIGHT)
    image = cv2.warpAffine(image, np.array(transform), input_size, flags=cv2.INTER_CUBIC)
    return np.asarray(image.clip(-0.5, 1.5))


def encode_text(text: str) -> list[int]:
    """Return the training target for `text`, as indices into ALPHABET."""
    normalized_text = re.sub(" +", " ", text.strip()).upper()
    return [
        ALPHABET.index(character if character in ALPHABET[1:] else UNKNOWN_SYMBOL)
        for character in normalized_text
    ]


def _predict_probabilities(line_image: np.ndarray) -> np.ndarray:
    logits = run_network(line_image[:, :, None], LAYERS, CHECKPOINT_PATH)[0]
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))

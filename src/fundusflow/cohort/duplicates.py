"""Which images are duplicates, and which belong to one patient, eye, exam or split group."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fundusflow.imaging.scan import SIGNATURE_SIDE, decode_signature

COARSE_SIDE = 16
BLOCK_SIZE = 256  # rows of the similarity matrix that are computed at a time
MAX_MATCHES = 4  # per image; enough to join any number of copies into one component
PAIR_COLUMN_TYPES = {"first": int, "second": int, "similarity": float, "is_identical": bool}


def assign_opaque_ids(images: pd.DataFrame) -> pd.DataFrame:
    """Add `patient`, `eye` and `exam`. Without a patient ID, each file counts as a patient.

    They are empty for a file that has no patient ID and was not opened.
    """
    file_names = images["image"].str.replace(r"#\d+$", "", regex=True)
    has_id = images["patient_id"] != ""
    patient_keys = ("id " + images["patient_id"]).where(has_id, "file " + file_names)
    is_counted = has_id | (images["pixel_hash"] + images["problem"] != "")
    # Patients are numbered by content, since the order of record numbers could identify them.
    content_order = images[is_counted].sort_values(["pixel_hash", "image_id", "image"]).index
    serial_numbers = pd.Series(pd.factorize(patient_keys[content_order])[0] + 1, content_order)
    patients = ("P" + serial_numbers.astype(str).str.zfill(5)).reindex(images.index)
    eyes = patients + images["side"]
    visit_codes = pd.Series(pd.factorize(images["visit"], sort=True)[0], images.index)
    visit_numbers = visit_codes.groupby(patient_keys).rank(method="dense").astype(int)
    ids = {"patient": patients, "eye": eyes, "exam": eyes + "-" + visit_numbers.astype(str)}
    return images.assign(**{name: values.fillna("") for name, values in ids.items()})


def group_linked_patients(patients: pd.Series, pairs: pd.DataFrame) -> pd.Series:
    """Return each row's split group: the lowest patient ID that `pairs` connects to its own."""
    codes, patient_ids = pd.factorize(patients, sort=True)
    components = label_components(len(patient_ids), codes[pairs["first"]], codes[pairs["second"]])
    first_members = np.unique(components, return_index=True)[1]
    return pd.Series(patient_ids[first_members[components[codes]]], patients.index)


def find_duplicate_pairs(
    images: pd.DataFrame, encoded_signatures: pd.Series, threshold: float
) -> pd.DataFrame:
    """Return the pairs of rows whose pixels are identical, or correlate at least `threshold`.

    The columns are the row indices `first` and `second`, `similarity`, `is_identical` and
    `is_same_eye`. `encoded_signatures` is indexed by `image`. A row is paired only with the most
    similar earlier rows, so that n copies make about n pairs.
    """
    rows = np.flatnonzero(images["field"] != "")
    content_ids = images.iloc[rows].groupby(["pixel_hash", "width", "height"]).ngroup()
    _, first_indices, inverse = np.unique(content_ids, return_index=True, return_inverse=True)
    original_rows = rows[first_indices][inverse]
    pairs = [
        (original_row, row, 1.0, True)
        for original_row, row in zip(original_rows, rows, strict=True)
        if original_row != row
    ]
    unique_rows = rows[original_rows == rows]
    signatures = np.empty((len(unique_rows), SIGNATURE_SIDE**2), np.int8)
    indices = pd.Index(images["image"].iloc[unique_rows]).get_indexer(encoded_signatures.index)
    for index, text in zip(indices, encoded_signatures, strict=True):
        if index >= 0:
            signatures[index] = decode_signature(text)
    eyes = pd.factorize(images["eye"])[0]
    for first_index, second_index, similarity in find_similar_pairs(
        signatures, eyes[unique_rows], threshold
    ):
        pairs.append((unique_rows[first_index], unique_rows[second_index], similarity, False))
    table = pd.DataFrame(pairs, columns=list(PAIR_COLUMN_TYPES)).astype(PAIR_COLUMN_TYPES)
    return table.assign(is_same_eye=eyes[table["first"]] == eyes[table["second"]])


def find_similar_pairs(
    signatures: np.ndarray, eyes: np.ndarray, threshold: float
) -> list[tuple[int, int, float]]:
    """Return (earlier index, later index, correlation) for each similar pair of `signatures`.

    All pairs are compared at COARSE_SIDE, and the matches are confirmed at full resolution.
    """
    factor = SIGNATURE_SIDE // COARSE_SIDE
    blocks = signatures.reshape(-1, COARSE_SIDE, factor, COARSE_SIDE, factor)
    block_sums = blocks.sum(axis=2, dtype=np.int16).sum(axis=3, dtype=np.int16)
    coarse_vectors = _normalize_rows(block_sums.reshape(len(signatures), COARSE_SIDE**2))
    pairs: list[tuple[int, int, float]] = []
    for start in range(0, len(coarse_vectors), BLOCK_SIZE):
        stop = start + BLOCK_SIZE
        scores = coarse_vectors[start:stop] @ coarse_vectors[:stop].T
        scores[:, start:] = np.tril(scores[:, start:], -1)
        for row in np.flatnonzero(scores.max(axis=1) >= threshold):
            index, matches = start + int(row), np.flatnonzero(scores[row] >= threshold)
            matches = matches[np.argsort(-scores[row, matches], kind="stable")]
            # An eye's own frames must not displace a copy that is filed under another eye.
            is_same_eye = eyes[matches] == eyes[index]
            matches = np.concatenate(
                [matches[is_same_eye][:1], matches[~is_same_eye][:MAX_MATCHES]]
            )
            query = _normalize_rows(signatures[[index]])[0]
            correlations = _normalize_rows(signatures[matches]) @ query
            pairs += [
                (match, index, correlation)
                for match, correlation in zip(matches.tolist(), correlations, strict=True)
                if correlation >= threshold
            ]
    return pairs


def label_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each node's connected component. Undirected edges join `sources` to `targets`."""
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1])


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1))

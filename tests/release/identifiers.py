"""Synthetic cohorts with planted patient identifiers, and a search for those in any output."""

import base64
import io
import re
import zipfile
import zlib

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pydicom
import pytesseract
from PIL import Image
from pydicom.pixels import set_pixel_data

from fundusflow.config.cohort import PhantomConfig
from fundusflow.synthetic.angiograms import simulate_angiograms
from fundusflow.synthetic.photographs import simulate_photographs
from stamps import burn_in_text

SURNAME, RECORD_PREFIX, VISIT_DATE = "QUORNWELL", "MRN7741", "2019-11-23"
WITHDRAWN_RECORD = f"{RECORD_PREFIX}000"
IDENTIFIER_PATTERN = re.compile(rb"quornwell|mrn7741|2019-?11-?23", re.IGNORECASE)
OCR_FRAGMENT_PATTERN = re.compile(r"QUORN|NWELL|MRN|7741")
WHITE = (255, 255, 255)


def write_photograph_cohort(project, patient_count=20):
    """Write photographs with identifiers in pixels, paths, cells and tags; return the settings.

    Every other patient's images are DICOM.
    """
    image_directory, source_directory = project / f"{SURNAME} exports", project / "simulated"
    phantom = PhantomConfig(modality="colour", size=320, follow_up=0, progression=0)
    rows = []
    for patient_index in range(patient_count):
        record = f"{RECORD_PREFIX}{patient_index:03d}"
        (image_directory / record).mkdir(parents=True)
        is_dicom = patient_index % 2
        for row in simulate_photographs(
            patient_index, phantom, 0, source_directory, source_directory / "lesions"
        ):
            pixels = _burn_in_identifiers(Image.open(source_directory / row["File"]), record)
            file = f"{record}/{SURNAME}_{VISIT_DATE}_{row['Eye']}.{'dcm' if is_dicom else 'png'}"
            if is_dicom:
                _write_dicom(image_directory / file, pixels, record)
            else:
                Image.fromarray(pixels).save(image_directory / file)
            identifiers = {"File": file, "MRN": record, "Name": SURNAME, "Date": VISIT_DATE}
            rows.append(identifiers | {key: row[key] for key in ("Eye", "Sex", "DR grade")})
    pd.DataFrame(rows).to_csv(project / f"{SURNAME}.csv", index=False)
    return {
        "images": image_directory.name,
        "sheet": f"{SURNAME}.csv",
        "columns": {"image": "File", "patient": "MRN", "eye": "Eye", "visit": "Date", "sex": "Sex"},
        "labels": {"grade": {"column": "DR grade", "scale": "icdr"}},
        "exclude": {"withdrew": {"column": "MRN", "is": [WITHDRAWN_RECORD]}},
        "include": {"recent": {"column": "Date", "at_least": VISIT_DATE}},
    }


def _burn_in_identifiers(image, record):
    pixels = np.pad(image, ((0, 40), (0, 0), (0, 0)))
    # The name overlaps the retina, and the record number is below it.
    texts = (70, 40, f"{SURNAME} JANE"), (6, 330, f"{record} {VISIT_DATE}")
    pixels = burn_in_text(pixels, *texts, size=20, fill=WHITE)
    # Ingest does not detect vertical text.
    rotated_pixels = burn_in_text(np.rot90(pixels, -1), (120, 60, record), size=18, fill=WHITE)
    return np.ascontiguousarray(np.rot90(rotated_pixels))


def _write_dicom(path, pixels, record):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    set_pixel_data(dataset, pixels, "RGB", 8)
    dataset.PatientName, dataset.PatientID = f"{SURNAME}^JANE", record
    dataset.InstitutionName = dataset.StationName = dataset.ImageComments = SURNAME
    dataset.StudyDate = dataset.AcquisitionDate = VISIT_DATE.replace("-", "")
    dataset.save_as(path, enforce_file_format=True)


def get_angiogram_directory(project, first_patient_index=0):
    return project / f"{SURNAME} angiograms {first_patient_index}"


def write_angiogram_cohort(project, first_patient_index=0, patient_count=20):
    """Write angiograms and return the cohort's settings.

    Identifiers are in paths, cells, a header, a corrupt file's name and a row without a file.
    """
    image_directory = get_angiogram_directory(project, first_patient_index)
    source_directory, phantom, rows = project / "simulated", PhantomConfig(size=256, frames=4), []
    for patient_index in range(first_patient_index, first_patient_index + patient_count):
        record = f"{RECORD_PREFIX}{patient_index:03d}"
        (image_directory / record).mkdir(parents=True)
        caller_title = "Son of" if patient_index == first_patient_index else "Mrs"
        for row in simulate_angiograms(
            patient_index, phantom, 0, source_directory, source_directory / "lesions"
        ):
            file = f"{record}/{SURNAME}_{VISIT_DATE}_{row['File'].partition('/')[2]}"
            (source_directory / row["File"]).rename(image_directory / file)
            identifiers = {"File": file, "MRN": record, "Date": VISIT_DATE}
            identifiers[f"Seen by {SURNAME}"] = "yes"
            identifiers["Notes"] = f"{caller_title} {SURNAME} rang on {VISIT_DATE}"
            rows.append(
                identifiers | {key: row[key] for key in ("Eye", "Sex", "DR grade", "seconds")}
            )
    (image_directory / rows[-1]["File"]).write_bytes(b"broken")
    (image_directory / rows[-2]["File"]).unlink()
    pd.DataFrame(rows).to_csv(image_directory.with_suffix(".csv"), index=False)
    return {
        "images": image_directory.name,
        "sheet": f"{image_directory.name}.csv",
        "columns": {"image": "File", "patient": "MRN", "eye": "Eye", "visit": "Date"},
        "labels": {"grade": {"column": "DR grade", "scale": "icdr"}},
        "timing": {"column": "seconds"},
    }


def iterate_decoded_contents(data):
    """Yield `data`, and all that Parquet, ZIP, PDF or Base64 encodes inside it."""
    yield data
    if data.startswith(b"PAR1"):
        table = pq.read_table(io.BytesIO(data))
        yield repr((table.schema.metadata, table.to_pydict())).encode()
    elif data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from (name.encode(), *iterate_decoded_contents(archive.read(name)))
    elif data.startswith(b"%PDF"):
        for stream in re.findall(rb"FlateDecode.*?stream\n(.*?)\nendstream", data, re.DOTALL):
            yield zlib.decompressobj().decompress(stream).replace(b"\0", b"")
    else:
        for payload in re.findall(rb"base64,([A-Za-z0-9+/]{40,}=*)", data):
            yield from iterate_decoded_contents(base64.b64decode(payload + b"=="))


def find_identifiers(path):
    """Return the planted identifiers in the file's name or content."""
    contents = (path.name.encode(), *iterate_decoded_contents(path.read_bytes()))
    return {match.decode() for data in contents for match in IDENTIFIER_PATTERN.findall(data)}


def recognize_identifiers(image):
    """Return the fragments of planted identifiers that Tesseract reads in light text."""
    grey = np.asarray(image.convert("RGB")).min(axis=2)
    if max(grey.shape) < 600:
        grey = np.asarray(Image.fromarray(grey).resize((2 * grey.shape[1], 2 * grey.shape[0])))
    text = pytesseract.image_to_string(255 - grey, config="--psm 11")
    return set(OCR_FRAGMENT_PATTERN.findall(text))

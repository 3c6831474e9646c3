"""Writes that are interrupted, by a kill or by a file-size limit that simulates a full disk."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from file_limits import limit_file_size, list_files
from fundusflow.core.errors import DISK_FULL_MESSAGE, format_user_error
from fundusflow.core.files import remove_abandoned_files, write_atomically
from fundusflow.runtime.session import pop_job_problems
from fundusflow.synthetic.camera import save_frame
from fundusflow.timing import ocr

WRITER_SCRIPT = """
import pathlib, sys
from fundusflow.core.files import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("partial")
    print(flush=True)
    sys.stdin.read()
"""


def test_interrupted_write_keeps_the_previous_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("previous")
    with pytest.raises(OSError, match="disk full"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("disk full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_truncated_jpeg_is_not_kept(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (128, 128), np.uint8)
    with pytest.raises(OSError), limit_file_size(4096):
        save_frame(Image.fromarray(noise), tmp_path / "a.jpg", noise < 0, tmp_path / "a.png")
    assert list_files(tmp_path) == []


def test_library_error_on_a_full_disk_becomes_an_os_error(tmp_path):
    with (
        pytest.raises(OSError) as error_info,
        limit_file_size(4096),
        write_atomically(tmp_path / "weights"),
    ):
        raise RuntimeError("unexpected pos 576 vs 534")
    assert (error_info.value.errno, error_info.value.filename) == (errno.EFBIG, str(tmp_path))


def test_truncated_tesseract_output_raises(monkeypatch):
    pages = [np.full((30, 80), 255, np.uint8)] * 3
    assert len(ocr.recognise_pages(pages)) == 3
    image_to_data = ocr.pytesseract.image_to_data

    def truncate_output(*arguments, **options):
        return "".join(image_to_data(*arguments, **options).splitlines(keepends=True)[:2])

    monkeypatch.setattr(ocr.pytesseract, "image_to_data", truncate_output)
    with pytest.raises(OSError, match="incomplete"):
        ocr.recognise_pages(pages)


def test_full_disk_is_reported_even_if_the_message_file_is_empty(tmp_path):
    assert format_user_error(OSError(errno.EDQUOT, "")) == DISK_FULL_MESSAGE
    assert format_user_error(OSError(errno.EIO, "")) is None
    (tmp_path / "scan.log.problem").touch()
    assert pop_job_problems(tmp_path) == [DISK_FULL_MESSAGE]


def test_only_temporary_files_of_exited_processes_are_removed(tmp_path):
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "cache/entry"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        remove_abandoned_files(tmp_path)
        assert len(list_files(tmp_path)) == 1
        writer.kill()
    recent_remote_file, expired_remote_file = (
        tmp_path / f".partial.00000000-{pid}-{'a' * 32}.csv" for pid in (1, 2)
    )
    unrelated_file = tmp_path / ".partial.download.jpg"
    for path in (recent_remote_file, expired_remote_file, unrelated_file):
        path.touch()
    for path in (expired_remote_file, unrelated_file):
        os.utime(path, (0, 0))
    remove_abandoned_files(tmp_path)
    assert set(list_files(tmp_path)) == {recent_remote_file, unrelated_file}

import errno

import numpy as np
import pytest

from file_limits import limit_file_size, list_files
from fundusflow.config.training import TrainingConfig
from fundusflow.core.cache import Cache
from fundusflow.core.files import hash_file, hash_values


def test_value_is_computed_once_per_key_setting_and_computation(tmp_path):
    calls = []

    def get_value(key, setting, computation=hash_values):
        cache = Cache(tmp_path, computation, setting)
        return cache.get_json(key, lambda: calls.append(key) or len(calls))

    assert [get_value("a", 1), get_value("a", 1), get_value("b", 1)] == [1, 1, 2]
    assert [get_value("a", 2), get_value("a", 1, hash_file)] == [3, 4]


def test_record_settings_are_compared_by_value(tmp_path):
    directories = [
        Cache(tmp_path, hash_values, TrainingConfig(epochs=epochs)).directory
        for epochs in (1, 1, 2)
    ]
    assert directories[0] == directories[1] != directories[2]


def test_truncated_array_is_not_cached(tmp_path):
    cache, array = Cache(tmp_path, hash_values), np.arange(1020.0)
    with pytest.raises(OSError) as error_info, limit_file_size(8192):
        cache.get_array("key", lambda: array)
    assert error_info.value.errno == errno.EFBIG
    assert list_files(tmp_path) == []

import pandas as pd
import pytest

from fundusflow.core.tables import INTEGER, TEXT, TableSchema, read_table, write_table

SCHEMA = TableSchema({"image_id": TEXT}, optional={"fold": INTEGER}, prefixes={"label.": INTEGER})


def test_declared_columns_are_written_with_their_types(tmp_path):
    frame = pd.DataFrame({"label.grade": [2.0], "fold": [1.0], "image_id": ["a"]})
    write_table(frame, tmp_path / "table.parquet", SCHEMA)
    table = read_table(tmp_path / "table.parquet")
    assert list(table) == ["image_id", "label.grade", "fold"]
    assert table["label.grade"].dtype == table["fold"].dtype == "int64"


@pytest.mark.parametrize(
    ("columns", "error_type", "message"),
    [
        ({"image_id": ["a"], "patient_id": ["7"]}, ValueError, "patient_id"),
        ({"fold": [1]}, KeyError, "image_id"),
        ({"image_id": ["a"], "fold": [0.5]}, ValueError, "fold"),
    ],
    ids=["undeclared", "missing", "mistyped"],
)
def test_invalid_table_is_not_written(tmp_path, columns, error_type, message):
    with pytest.raises(error_type, match=message):
        write_table(pd.DataFrame(columns), tmp_path / "table.parquet", SCHEMA)
    assert list(tmp_path.iterdir()) == []

import pandas as pd
import pytest

from fundusflow.core.errors import UserError
from fundusflow.core.tables import ASSIGNMENTS
from fundusflow.studies.base import build_assignments


def build_rows(grades):
    """Build two folds of four images. Each tests the pair that the other trains on."""
    splits = ["train", "train", "test", "test", "test", "test", "train", "train"]
    image_ids = list("abcd") * 2
    rows = {"image_id": image_ids, "patient": image_ids, "fold": [0] * 4 + [1] * 4, "split": splits}
    return pd.DataFrame(rows | {"label.grade": grades * 2, "side": "R"})


def test_assignments_have_only_declared_columns():
    assignments = build_assignments(build_rows([0, 1, 0, 1]), "grade")
    assert list(assignments) == ASSIGNMENTS.names
    assert assignments["truth"].tolist() == [0, 1] * 4


@pytest.mark.parametrize("grades", [[0, 1, 1, 1], [0, 1, None, None]])
def test_fold_with_fewer_than_two_training_classes_is_rejected(grades):
    with pytest.raises(UserError, match="of fold 1 have fewer than two classes of 'grade'"):
        build_assignments(build_rows(grades), "grade")

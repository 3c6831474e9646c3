"""The splitter. A group (a patient, or patients joined by a duplicate) is never divided."""

from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.config.studies.base import SplitsConfig
from fundusflow.core.errors import UserError

SPLIT_ROLES = ["train", "validation", "test"]  # from least to most held out
MIN_GROUPS = 3
OUTSIDE_PHASES = "outside the phases"


def assign_folds(groups: pd.Series, strata: pd.Series, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold index, with `strata` spread evenly over the folds."""
    order = _shuffle_within_strata(groups, strata, seed)
    if len(order) < fold_count:
        raise UserError(f"{len(order)} patients cannot fill {fold_count} folds. Lower `folds`.")
    return np.asarray(groups.map(pd.Series(np.arange(len(order)) % fold_count, order)))


def sample_holdout(groups: pd.Series, strata: pd.Series, fraction: float, seed: int) -> np.ndarray:
    """Return a row mask of a stratified `fraction` of the groups.

    A positive `fraction` selects at least one group, and never all.
    """
    order = _shuffle_within_strata(groups, strata, seed)
    count = min(max(1, round(fraction * len(order))), len(order) - 1) if fraction else 0
    offset = np.random.default_rng(seed).random()
    indices = ((np.arange(count) + offset) * len(order) / max(count, 1)).astype(int)
    return np.asarray(groups.isin(order[indices]))


def _shuffle_within_strata(groups: pd.Series, strata: pd.Series, seed: int) -> pd.Index:
    """Sort the groups by their highest stratum (the worse eye), in random order within each."""
    group_strata = strata.groupby(groups).max()
    return group_strata.sample(frac=1, random_state=seed).sort_values(kind="stable").index


def build_splits(
    units: pd.DataFrame, strata: pd.Series, config: SplitsConfig, seed: int
) -> pd.DataFrame:
    """Return the SPLITS table: every unit's role in every fold.

    The cohort's given split makes one fold, regardless of `config.folds`. Groups that are in the
    file `config.keep` have the roles recorded there, and only the others are sampled.
    """
    groups = units["group"]
    if groups.nunique() < MIN_GROUPS:
        raise UserError(
            f"A study needs at least {MIN_GROUPS} patients; {groups.nunique()} are left."
        )
    given_roles = resolve_given_roles(units) if config.use_given else None
    fold_count = config.folds if given_roles is None else 1
    previous_roles = _read_previous_roles(units, config.keep, fold_count)
    is_new = (previous_roles[:, 0] == "").astype(bool)
    if given_roles is not None:
        test_masks = [given_roles == "test"]
    elif fold_count == 1:
        test_masks = [previous_roles[:, 0] == "test"]
        test_masks[0][is_new] = sample_holdout(groups[is_new], strata[is_new], config.test, seed)
    else:
        if is_new.all():
            fold_indices = assign_folds(groups, strata, fold_count, seed)
        else:
            previous_folds = np.where(is_new, -1, (previous_roles == "test").argmax(axis=1))
            fold_indices = _extend_folds(groups, strata, previous_folds, fold_count, seed)
        test_masks = [fold_indices == fold for fold in range(fold_count)]
    fold_tables = []
    for fold, is_test in enumerate(test_masks):
        if given_roles is not None and (given_roles == "validation").any():
            is_validation = given_roles == "validation"
        else:
            is_validation, is_candidate = previous_roles[:, fold] == "validation", is_new & ~is_test
            is_validation[is_candidate] = sample_holdout(
                groups[is_candidate], strata[is_candidate], config.validation, seed + fold + 1
            )
        roles = np.select([is_test, is_validation], ["test", "validation"], "train").astype(object)
        fold_tables.append(units[["image_id", "patient"]].assign(fold=fold, split=roles))
    return pd.concat(fold_tables, ignore_index=True)


def rank_given_roles(images: pd.DataFrame) -> pd.Series:
    """Return each row's index of `given_split` in SPLIT_ROLES, or 0 if it has none."""
    ranks = {role: rank for rank, role in enumerate(SPLIT_ROLES)}
    return images["given_split"].map(ranks).fillna(0).astype(int)


def resolve_given_roles(units: pd.DataFrame) -> np.ndarray | None:
    """Return each unit's role in the cohort's given split, or None if there is no such split.

    A group takes the most held-out role of its units, and a group without a role trains. If no
    test set is given, the given validation set becomes the test set.
    """
    if "given_split" not in units:
        return None
    ranks = rank_given_roles(units).groupby(units["group"]).transform("max").to_numpy(int)
    if ranks.min() == ranks.max():
        return None
    return np.select([ranks == ranks.min(), ranks == ranks.max()], ["train", "test"], "validation")


def _read_previous_roles(units: pd.DataFrame, path: Path | None, fold_count: int) -> np.ndarray:
    """Return each unit's group's roles in the file `path`, with shape (units, fold_count).

    A group that is not in the file has the role "".
    """
    if path is None:
        return np.full((len(units), fold_count), "", object)
    try:
        splits = pd.read_csv(path, dtype=str, usecols=["image_id", "fold", "split"])
        roles = splits.astype({"fold": int}).pivot(index="image_id", columns="fold")["split"]
    except ValueError as error:
        raise UserError(f"splits.keep: {path} is not a study's splits.csv ({error}).") from None
    if not roles.isin(SPLIT_ROLES).all(axis=None):
        raise UserError(f"splits.keep: {path} lacks a role for some image. Name an unedited copy.")
    if roles.shape[1] != fold_count:
        raise UserError(
            f"splits.keep: {path} has {roles.shape[1]} folds and this study has {fold_count}. Make "
            "`folds` agree; a cohort's own split makes one fold unless `use_given` is false."
        )
    matched_units = units[["image_id", "group"]][units["image_id"].isin(roles.index)]
    if matched_units.empty:
        raise UserError(f"splits.keep: none of this study's images is in {path}. Correct the path.")
    # Patients whom a new duplicate has joined all take the roles of one image.
    representative_ids = matched_units.groupby("group")["image_id"].min()
    return np.asarray(roles.reindex(units["group"].map(representative_ids)).fillna(""), object)


def _extend_folds(
    groups: pd.Series, strata: pd.Series, previous_folds: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Assign each group whose previous fold is -1 to the fold with the fewest of its stratum."""
    order = _shuffle_within_strata(groups, strata, seed)
    group_strata = pd.factorize(strata.groupby(groups).max()[order], use_na_sentinel=False)[0]
    row_folds = pd.Series(previous_folds, groups.index)
    group_folds = row_folds.groupby(groups).first()[order].to_numpy(copy=True)
    counts = np.zeros((group_strata.max() + 1, fold_count), int)
    np.add.at(counts, (group_strata[group_folds >= 0], group_folds[group_folds >= 0]), 1)
    for index in np.flatnonzero(group_folds < 0):
        group_folds[index] = np.lexsort((counts.sum(axis=0), counts[group_strata[index]]))[0]
        counts[group_strata[index], group_folds[index]] += 1
    return np.asarray(groups.map(pd.Series(group_folds, order)))


def partition_by_given_split(images: pd.DataFrame) -> pd.DataFrame:
    """Add `partition`: each image's role in the cohort's given split, or "" if there is none."""
    roles = images["given_split"]
    return _assign_partitions(images, roles if roles.nunique() > 1 else roles.str[:0])


def partition_by_study_split(
    images: pd.DataFrame, splits: pd.DataFrame, phases: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return a study's images with `partition`: their role or, in cross-validation, test fold.

    With the PHASES table, they also get `phase`, a categorical in order of time. Calibrated phases
    differ by fold, so an image has its phase in the fold that tests it.
    """
    partitions = splits["split"]
    if splits["fold"].nunique() > 1:
        splits = splits[splits["split"] == "test"]
        partitions = "Fold " + (splits["fold"] + 1).astype(str)
    rows = splits[["image_id", "fold"]].assign(partition=partitions).sort_values("fold")
    if phases is not None:
        phases = phases[phases["phase"].fillna("") != ""]
        phase_order = phases.groupby("phase")["seconds"].median().sort_values().index.tolist()
        rows = rows.merge(phases[["image_id", "fold", "phase"]], "left", ["image_id", "fold"])
        phase = pd.Categorical(rows["phase"].fillna(OUTSIDE_PHASES), [*phase_order, OUTSIDE_PHASES])
        rows["phase"] = phase.remove_unused_categories()
    rows = rows.merge(images.drop(columns="phase", errors="ignore"), on="image_id")
    return _assign_partitions(rows, rows["partition"])


def group_by_partition(images: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return all `images` under "All", and then the rows of each non-empty `partition`."""
    partitions = images.groupby("partition", observed=True)
    return {"All": images} | {str(name): rows for name, rows in partitions if name}


def _assign_partitions(images: pd.DataFrame, partitions: pd.Series) -> pd.DataFrame:
    names = partitions.str.capitalize()
    categories = dict.fromkeys([*(role.capitalize() for role in SPLIT_ROLES), *names])
    return images.assign(partition=pd.Categorical(names, list(categories)))

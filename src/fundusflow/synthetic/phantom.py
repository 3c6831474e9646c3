"""The step that writes a synthetic cohort."""

from functools import partial

import pandas as pd

from fundusflow.config.cohort import PhantomConfig
from fundusflow.core.job import Job
from fundusflow.core.parallel import map_threads
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import write_csv
from fundusflow.synthetic.angiograms import simulate_angiograms, simulate_hyperfluorescence
from fundusflow.synthetic.photographs import simulate_four_fields, simulate_photographs

# Each modality's simulator, and the columns of its rows that are ground truth.
SIMULATORS = {
    "angiography": (simulate_angiograms, ["seconds", "first_cut", "second_cut"]),
    "colour": (simulate_photographs, ["new_lesions"]),
    "four_fields": (simulate_four_fields, ["peripheral"]),
    "hyperfluorescence": (simulate_hyperfluorescence, ["seconds"]),
}


@validate_settings
def make_phantom(job: Job, *, config: PhantomConfig, seed: int) -> None:
    """Write the images and the sheet, and separately the lesion masks and the ground truth.

    `config.seed`, if it is set, overrides `seed`.
    """
    simulator, ground_truth_columns = SIMULATORS[config.modality]
    simulate_patient = partial(
        simulator,
        config=config,
        seed=seed if config.seed is None else config.seed,
        image_directory=job.output["images"],
        mask_directory=job.output["lesion_masks"],
    )
    rows_by_patient = map_threads(simulate_patient, range(config.patients), job.threads)
    frames = pd.DataFrame([row for rows in rows_by_patient for row in rows])
    write_csv(frames.drop(columns=ground_truth_columns), job.output["sheet"], synthetic=True)
    write_csv(frames[["File", *ground_truth_columns]], job.output["ground_truth"], synthetic=True)

# Does the whole angiogram grade better than its last frame? A synthetic cohort whose lesions end
# alike and differ in how they get there. It is sized for minutes on two CPU cores. Start with
#   fundusflow init DIR --example phantom-temporal
cpu_threads: 1 # networks this small are quickest side by side
cohorts:
  films:
    # With `evolving: false` the lesions do not change, and the sequence should gain nothing.
    phantom: {modality: hyperfluorescence, evolving: true, patients: 200, frames: 6, size: 256}
studies:
  time:
    kind: temporal
    cohort: films
    label: hyperfluorescence
    phases: {scheme: [110, 400], calibrate: false}
    splits: {folds: 1, test: 0.3}
    backbone: {model: convnext_atto.d2_in1k, size: 64}
    head: {width: 128}
    head_training: {epochs: 20}
    training: {epochs: 8, learning_rate: 0.0002}

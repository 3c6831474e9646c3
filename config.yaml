# The demo: a synthetic cohort with planted timers, phases and a late loss of lesion contrast.
# It is sized for minutes on a laptop. For real work, start from `fundusflow init`: the defaults
# use larger networks, larger images and more repeats.
cpu_threads: 1 # networks this small are quickest side by side
cohorts:
  phantom:
    phantom: {patients: 50, frames: 8, cuts: [110, 400], late_contrast_loss: 0.7}
    features:
      texture: {set: texture, diameter: 256}
      pyradiomics: {set: pyradiomics, diameter: 96}
  photographs:
    # Colour photographs. Some patients return with more haemorrhages and exudates.
    phantom: {modality: colour, patients: 50, size: 256}
    features:
      texture: {set: texture, diameter: 224}
  films:
    # Angiograms whose lesions end alike, and differ in how they get there.
    phantom: {modality: hyperfluorescence, patients: 40, frames: 6, size: 256}
  fields:
    # Four photographs an eye. Some eyes' worst lesions lie outside the central one.
    phantom: {modality: four_fields, patients: 24, size: 256}
studies:
  phase:
    kind: acquisition_effect
    cohort: phantom
    label: grade
    phases:
      scheme: calibrated
      backbone: {model: convnext_atto.d2_in1k, size: 128}
      resamples: 100
    splits: {folds: 3}
    backbones:
      ConvNeXt-Atto: {model: convnext_atto.d2_in1k, size: 128}
      Swin-T: {model: swin_tiny_patch4_window7_224.ms_in1k, size: 112, frozen_stages: 3}
    training: {epochs: 3, learning_rate: 0.0005, seeds: 1}
  texture:
    kind: radiomics
    cohort: photographs
    label: grade
    repeats: 4
    permutations: 199
  time:
    kind: temporal
    cohort: films
    label: hyperfluorescence
    phases: {scheme: [110, 400], calibrate: false}
    splits: {folds: 3}
    backbone: {model: convnext_atto.d2_in1k, size: 64}
    head: {width: 64}
    head_training: {epochs: 20, batch_size: 16}
    training: {epochs: 3, learning_rate: 0.0001, seeds: 1}
  stage:
    kind: staging
    cohort: fields
    label: grade
    baseline_label: grade_single_field
    splits: {folds: 2}
    refit: false
    backbones:
      ConvNeXt-Atto: {model: convnext_atto.d2_in1k, size: 128, frozen_stages: 2}
    training: {epochs: 5, learning_rate: 0.0005, augment: false, mirror_views: false}

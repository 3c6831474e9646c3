# Does image quality change how well a network grades colour photographs?
# Data: DeepDRiD (Liu et al., Patterns 2022), as downloaded. Start with
#   fundusflow init DIR --example deepdrid-quality --images FOLDER
cohorts:
  deepdrid:
    images: ../data/deepdrid
    layout: deepdrid
    features:
      pyradiomics: {set: pyradiomics, diameter: 192}
studies:
  quality:
    kind: acquisition_effect
    cohort: deepdrid
    label: grade
    factor: Overall quality
    levels: {"1": Good, "0": Poor}
    # Sized for a laptop's CPU. On a GPU, delete the lines below to use the defaults.
    splits: {folds: 3}
    backbones:
      ConvNeXt-Atto: {model: convnext_atto.d2_in1k, size: 224}
    training: {epochs: 4, learning_rate: 0.0005, seeds: 1}

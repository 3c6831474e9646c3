# A grading model from the DeepDRiD training set, sized for two CPU cores.
#   fundusflow init DIR --example deepdrid-staging --images PATH
cpu_threads: 2
cohorts:
  deepdrid:
    images: ../data/deepdrid
    layout: deepdrid
studies:
  staging:
    kind: staging
    cohort: deepdrid
    label: grade
    # One model, which is `models/final`. For a steadier estimate, set `folds: 4`.
    splits: {folds: 1, test: 0.1, validation: 0.1}
    backbones:
      EfficientNet-B0: {model: efficientnet_b0.ra_in1k, size: 384, drop_path: 0.1}
    training: {epochs: 10, learning_rate: 0.001, balance: 0}

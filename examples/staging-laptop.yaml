# A frozen backbone: each image passes through it once for all folds, and only the head learns. It
# takes minutes on a laptop and is less accurate than fine-tuning.
#   fundusflow init DIR --example staging-laptop --images PATH
cohorts:
  deepdrid:
    images: ../data/deepdrid
    layout: deepdrid
studies:
  staging:
    kind: staging
    cohort: deepdrid
    label: grade
    backbones:
      ConvNeXt-T: {model: convnext_tiny.fb_in22k, size: 384, frozen_stages: 4, pooling: avgmax}
    training: {epochs: 30, learning_rate: 0.001, augment: false, mirror_views: false, precision: full}

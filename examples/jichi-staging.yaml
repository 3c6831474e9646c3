# The staging paper (Takahashi et al., PLoS ONE 2017) on its own data: figshare 4879853, CC BY 4.0.
# As published it trains 32 networks for 400 epochs at up to 1,272 px, which needs several GPUs.
#   fundusflow init DIR --example jichi-staging --images PATH
cohorts:
  jichi:
    images: ../data/dmr
    layout: jichi
studies:
  # AI1 learns the grade from all fields and AI2 that of the single field. Each is scored on both.
  holdouts: &paper
    kind: staging
    cohort: jichi
    label: [grade, grade_single_field]
    holdouts: 3
    holdout_from: photographed_once
    splits: {test: 0.05, validation: 0}
    refit: false
    backbones:
      # The paper cut 88 of 2,720 px from each side, and halved the rest.
      GoogLeNet: &googlenet {model: googlenet, pretrained: false, size: 1272, margin: 0.0324}
      ResNet-50: {model: resnet50, pretrained: false, size: 636, margin: 0.0324}
    # The paper gives the epochs, batch and rate. The rest is plain SGD.
    training:
      epochs: 400
      batch_size: 4
      learning_rate: 0.001
      optimiser: sgd
      weight_decay: 0.0002
      loss: cross_entropy
      balance: 0
      clip_norm: 0
      augment: false
      mirror_views: false
    grading: {calibrate: false, decision: likeliest}
    published: {grade: 0.81, grade_single_field: 0.77}
  folds:
    <<: *paper
    label: grade
    holdouts: 0
    splits: {folds: 20, validation: 0}
    backbones: {GoogLeNet: *googlenet}
    published: {grade: 0.80}

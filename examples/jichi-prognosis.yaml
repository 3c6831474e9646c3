# The staging paper's second experiment: 15 prognosis classes against the Davis grade and graders.
# The public list.csv has no prognosis, so add a column `Prognosis` (0 to 14) to your copy of it.
#   fundusflow init DIR --example jichi-prognosis --images PATH
cohorts:
  jichi:
    images: ../data/dmr
    layout: jichi
    labels:
      prognosis: {column: Prognosis, scale: prognosis, starts_at: 0, per_exam: false}
studies:
  prognosis:
    kind: staging
    cohort: jichi
    label: prognosis
    baseline_label: grade
    # graders: [First specialist, Second specialist]
    holdouts: 3
    splits: {test: 0.05, validation: 0}
    refit: false
    backbones:
      GoogLeNet: {model: googlenet, pretrained: false, size: 1272, margin: 0.0324}
    training:
      epochs: 400
      batch_size: 4
      learning_rate: 0.0001
      optimiser: sgd
      weight_decay: 0.0002
      balance: 0
      clip_norm: 0
      augment: false
      mirror_views: false
    grading: {calibrate: false}
    published: {prognosis: 0.96}

# The cohort of phantom-effect.yaml without the loss of lesion contrast. The verdict should not be
# "different". So few patients can seldom show equivalence either: expect "inconclusive".
cohorts:
  phantom:
    phantom: {patients: 50, frames: 6, cuts: [110, 400], late_contrast_loss: 0}
studies:
  phase:
    kind: acquisition_effect
    cohort: phantom
    label: grade
    phases:
      scheme: {Venous: [0, 110], Recirculation: [110, 400], Late: [400]}
      calibrate: false
    splits: {folds: 3}
    backbones:
      ConvNeXt-Atto: {model: convnext_atto.d2_in1k, size: 128}
    training: {epochs: 4, learning_rate: 0.0005, seeds: 1}
    features: []
    subgroups: [Sex, Age]

# A synthetic cohort whose lesions lose 95% of their contrast in the late phase. The verdict should
# be "different". With 50 patients and about 150 late frames, a gap in accuracy has a standard error
# near 5 points, so a fall of 20 points is found about nine times in ten.
cohorts:
  phantom:
    phantom: {patients: 50, frames: 6, cuts: [110, 400], late_contrast_loss: 0.95}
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

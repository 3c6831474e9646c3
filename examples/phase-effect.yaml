# Does angiographic phase change how well a network stages diabetic retinopathy? The settings of
# "Intelligent Staging Performance of Diabetic Retinopathy Based on Fundus Fluorescein Angiography
# Images with Different Angiographic Phases". It needs a GPU. docs/acquisition-effect.md lists the
# counterpart of each of the paper's tables. Start with
#   fundusflow init DIR --example phase-effect --images FOLDER --sheet FILE
cohorts:
  angiograms:
    images: ../data/angiograms
    sheet: ../data/grades.xlsx
    columns: {image: File, patient: Patient, eye: Eye, orientation: Orientation}
    labels:
      international: {column: International grade, scale: icdr}
      chinese: {column: Chinese stage, scale: chinese}
      international_pdr: {from: international, task: npdr_vs_pdr}
      chinese_pdr: {from: chinese, task: npdr_vs_pdr}
studies:
  phase:
    kind: acquisition_effect
    cohort: angiograms
    label: [international, chinese, international_pdr, chinese_pdr]
    balance: [international_pdr, chinese_pdr]
    phases: {scheme: clinical}
    saliency: {layer: final}
    # The paper does not say whether it trained one model or one a phase. `each` and `both` do that.
    train_on: all
    # The paper's 8:2 holdout, but by patient. It is usually too small for a verdict, and leaves no
    # patients to fit temperatures on. Delete this line and `keep_epoch` for cross-validation.
    splits: {folds: 1, test: 0.2, validation: 0}
    backbones:
      Swin-T: {model: swin_tiny_patch4_window7_224.ms_in22k, size: 256, frozen_stages: 2}
      ConvNeXt-T: {model: convnext_tiny.fb_in22k, size: 224, frozen_stages: 2}
    training:
      epochs: 100
      batch_size: 32
      learning_rate: 0.0001
      weight_decay: 0.00001
      schedule: constant
      augment: false
      keep_epoch: last
      seeds: 3
    features: []
    published:  # the accuracies of its Tables 7, 10, 13 and 16
      international:
        Swin-T: {Venous: 0.8355, Recirculation: 0.8148, Late: 0.7746}
        ConvNeXt-T: {Venous: 0.8667, Recirculation: 0.8384, Late: 0.8187}
      chinese:
        Swin-T: {Venous: 0.8087, Recirculation: 0.7945, Late: 0.7666}
        ConvNeXt-T: {Venous: 0.8578, Recirculation: 0.8553, Late: 0.8098}
      international_pdr:
        Swin-T: {Venous: 0.9375, Recirculation: 0.9372, Late: 0.9276}
        ConvNeXt-T: {Venous: 0.9492, Recirculation: 0.9473, Late: 0.9406}
      chinese_pdr:
        Swin-T: {Venous: 0.9330, Recirculation: 0.9173, Late: 0.9167}
        ConvNeXt-T: {Venous: 0.9330, Recirculation: 0.9259, Late: 0.9167}

# "Beyond the Last Frame", with its own settings and every arm. It needs a GPU.
# Data: the 3rd APTOS competition's angiograms (AngioReport; Zhang, Chotcomwongse et al. 2023), as
# downloaded. Start with
#   fundusflow init DIR --example temporal --images FOLDER
cohorts:
  aptos:
    images: ../data/aptos2023
    layout: aptos2023
    labels:
      HyperF_Fovea: {column: HyperF_Fovea, scale: ["no", "yes"]}
studies:
  temporal:
    kind: temporal
    cohort: aptos
    label: [HyperF_Type, HyperF_Fovea]
    # For like-for-like results, take the paper's split and frame times from your copy of this
    # file, which is in Idiap's mednet package. Without it, timers are read and patients drawn.
    # schedule: temporal_hyperftype.json
    splits: {folds: 1, test: 0.15, validation: 0.18}
    phases: {scheme: aptos2023}  # 103 and 518 s; this run's own calibration is reported beside them
    frames: {selection: per_phase, count: 12}
    backbone:
      model: vit_small_patch14_reg4_dinov2.lvd142m
      # The paper used RETFound Green, whose licence is non-commercial. If it allows your use, get
      # the file from release v0.1 of justinengelmann/RETFound_Green and replace the line above by:
      # model: retfound_green
      # weights: retfoundgreen_statedict.pth
      size: 224
      drop_path: 0.1
    arms:
      - times_only
      - frame_frozen
      - phase_frozen
      - mean_frozen
      - attention_frozen
      - gru_frozen
      - gru_pca
      - frame_finetuned
      - gru_joint
      - gru_shuffled
      - gru_time
    head: {width: 256, layers: 2, dropout: 0.2}
    training:
      epochs: 30  # the paper does not say
      batch_size: 16
      learning_rate: 0.00000968
      weight_decay: 0.005
      schedule: constant
      clip_norm: 0
      warm_start: false
    published:
      frame_finetuned: {macro: 0.82, Pooling: 0.76, Window defect: 0.78}
      gru_joint: {macro: 0.87, Pooling: 0.83, Window defect: 0.85}

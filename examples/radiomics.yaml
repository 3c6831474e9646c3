# The settings of "Radiomics-Based Fundus Photography Analysis in Diabetic Retinopathy", for your own
# photographs. docs/radiomics.md lists the counterpart of each of the paper's tables. Start with
#   fundusflow init DIR --example radiomics --images FOLDER --sheet FILE
cohorts:
  photographs:
    images: ../data/photographs
    sheet: ../data/grades.xlsx
    # Without repeat visits, delete `visit`.
    columns: {image: File, patient: Patient, eye: Eye, visit: Visit}
    labels:
      grade: {column: DR grade, scale: icdr}
    features:
      # The pyfeats library on the whole frame, black surround included. It is slow at full size:
      # `set: texture` is far faster, and follows the features' textbook definitions.
      paper: {set: pyfeats, region: whole, scale: true, diameter: native}
studies:
  texture:
    kind: radiomics
    cohort: photographs
    label: grade
    features: [paper]
    compare:
      No DR: [No DR]
      NPDR: [Mild NPDR, Moderate NPDR, Severe NPDR]
    follow_up:
      stages: [Mild NPDR, Moderate NPDR, Severe NPDR]
      same_stage: true
    repeats: 50
    folds: 5
    inner_folds: 5
    lambda_min_ratio: 0.0001  # glmnet's default
    resamples: 1000
    # The counts are those of its Results, which do not say whether the stages' are corrected.
    published:
      two_groups: {FOS: 6, GLCM: 1, Gabor: 13, Laws: 1}
      stages: {FOS: 14, GLCM: 7, Gabor: 11, Laws: 1}
      lasso: {AUC: 0.742, Sensitivity: 0.692, Specificity: 0.755}
      trends_without_pdr: {FOS: 0.088, GLCM: 0.035, Gabor: 0.105, Laws: 0.047}
      trends: {FOS: 0.024, GLCM: 0.026, Gabor: 0.007, Laws: 0.024}
      multinomial: {All features: 0.366, FOS: 0.395, GLCM: 0.326, Gabor: 0.268, Laws: 0.326}
      follow_up: {All: 0}

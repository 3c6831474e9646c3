# Which texture features differ between the stages of diabetic retinopathy, and do they classify?
# Data: IDRiD's disease grading set (Porwal et al. 2018, CC BY 4.0), as downloaded. Start with
#   fundusflow init DIR --example idrid-radiomics --images FOLDER
cohorts:
  idrid:
    images: ../data/idrid
    layout: idrid
    features:
      # The paper scales to ±0.5 for the Gabor filters. The example `radiomics` has its other
      # choices of feature.
      texture: {set: texture, scale: true}
studies:
  texture:
    kind: radiomics
    cohort: idrid
    label: grade
    # As in the paper. All but `resamples` are also the defaults.
    compare:
      No DR: [No DR]
      NPDR: [Mild NPDR, Moderate NPDR, Severe NPDR]
    repeats: 50
    folds: 5
    inner_folds: 5
    resamples: 1000
    published:  # on the paper's own photographs
      two_groups: {FOS: 6, GLCM: 1, Gabor: 13, Laws: 1}
      stages: {FOS: 14, GLCM: 7, Gabor: 11, Laws: 1}
      lasso: {AUC: 0.742, Sensitivity: 0.692, Specificity: 0.755}
      trends_without_pdr: {FOS: 0.088, GLCM: 0.035, Gabor: 0.105, Laws: 0.047}
      trends: {FOS: 0.024, GLCM: 0.026, Gabor: 0.007, Laws: 0.024}
      multinomial: {All features: 0.366, FOS: 0.395, GLCM: 0.326, Gabor: 0.268, Laws: 0.326}

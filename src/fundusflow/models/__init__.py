"""Networks: training, saved models and prediction. The only package that imports torch."""

suppressPackageStartupMessages(library(glmnet))

# Fit on `x_train` at lambda.1se, and score `x_test`. `targets` has one row per training image,
# with `y` (0 or 1) and `inner_fold` (counted from 1).
fit_lasso <- function(x_train, targets, x_test, lambda_min_ratio) {
  # glmnet needs two columns, and never selects a constant one.
  append_constant_column <- function(features) cbind(as.matrix(features), 0)
  # Its warnings are about small classes and folds, which the caller reports.
  model <- suppressWarnings(cv.glmnet(
    append_constant_column(x_train), targets$y, family = "binomial", alpha = 1,
    type.measure = "auc", foldid = targets$inner_fold, lambda.min.ratio = lambda_min_ratio,
    keep = TRUE
  ))
  lambda_path <- model$glmnet.fit$lambda
  lambda_index <- match(model$lambda.1se, lambda_path)
  test_log_odds <- predict(model, append_constant_column(x_test), s = "lambda.1se")
  coefficients <- as.vector(coef(model, s = "lambda.1se"))
  list(
    tuning = data.frame(penalty = model$lambda.1se,
                        is_smallest_penalty = lambda_index == length(lambda_path),
                        is_tuned_on_auc = names(model$name) == "auc"),
    inner = data.frame(log_odds = unname(model$fit.preval[, lambda_index])),
    test = data.frame(log_odds = as.vector(test_log_odds)),
    coefficients = data.frame(value = coefficients[1 + seq_along(x_train)])
  )
}

get_glmnet_version <- function() {
  list(glmnet = data.frame(version = as.character(packageVersion("glmnet"))))
}

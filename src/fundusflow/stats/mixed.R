suppressPackageStartupMessages(library(glmmTMB))

# A variance below this is at the boundary, as in performance::check_singularity.
SINGULAR_TOLERANCE <- 1e-5

# Fit one model for each of `nestings`, the random intercepts, with `terms` as fixed effects.
# `data` has the responses y (squeezed) and y_clamped, and the integer codes level, patient and
# optionally side and orientation.
fit_beta_regression <- function(data, terms, nestings) {
  terms <- unlist(terms)
  nestings <- unlist(nestings)
  factor_columns <- setdiff(names(data), c("y", "y_clamped"))
  data[factor_columns] <- lapply(data[factor_columns], factor)
  models <- lapply(nestings, function(nesting) fit_model(data, "y", terms, nesting))
  structures <- cbind(structure = nestings, do.call(rbind, lapply(models, describe_fit)))
  converged_indices <- which(structures$converged)
  best_index <- converged_indices[which.min(structures$aic[converged_indices])]
  structures$selected <- seq_along(models) %in% best_index

  tables <- list()
  for (index in intersect(converged_indices, c(1, best_index))) {
    summary <- catch_error(summarise_fit(models[[index]], data, nestings[index]))
    if (is_error(summary)) {
      structures$problem[index] <- conditionMessage(summary)
      next
    }
    for (name in names(summary)) {
      rows <- cbind(structure = nestings[index], selected = index == best_index, summary[[name]])
      tables[[name]] <- rbind(tables[[name]], rows)
    }
  }
  if (length(best_index)) {
    tables$sensitivity <- analyse_sensitivity(data, terms, nestings[best_index])
  }
  c(list(structures = structures), tables)
}

catch_error <- function(expression) tryCatch(suppressWarnings(expression), error = identity)
is_error <- function(result) inherits(result, "error")
has_converged <- function(model) {
  !is_error(model) && model$fit$convergence == 0 && isTRUE(model$sdr$pdHess)
}
get_random_variances <- function(model) unlist(VarCorr(model)$cond)
is_singular <- function(model) any(get_random_variances(model) < SINGULAR_TOLERANCE)

fit_model <- function(data, response, terms, nesting, family = beta_family(), ...) {
  formula <- reformulate(c(terms, sprintf("(1 | %s)", nesting)), response)
  catch_error(glmmTMB(formula, data, family = family, ...))
}

describe_fit <- function(model) {
  if (is_error(model)) {
    return(data.frame(aic = NA_real_, bic = NA_real_, converged = FALSE, singular = FALSE,
                      problem = conditionMessage(model)))
  }
  data.frame(aic = as.numeric(AIC(model)), bic = as.numeric(BIC(model)),
             converged = has_converged(model), singular = is_singular(model),
             problem = if (has_converged(model)) "" else "did not converge")
}

summarise_fit <- function(model, data, nesting) {
  wald_tests <- car::Anova(model, type = "II")
  reference_grid <- emmeans::emmeans(model, ~level, type = "response", data = data)
  means <- as.data.frame(reference_grid)
  contrasts <- summary(pairs(reference_grid, adjust = "bonferroni"), infer = TRUE)
  level_pairs <- combn(as.integer(levels(data$level)), 2)
  # The residual variance needs the null model's intercept. If the performance package refits that
  # model from inside a function, it fails with only a warning and reports an ICC of 1.
  null_model <- fit_model(data, "y", "1", nesting, se = FALSE)
  list(
    wald = data.frame(term = rownames(wald_tests), chi2 = wald_tests$Chisq, df = wald_tests$Df,
                      p = wald_tests[["Pr(>Chisq)"]]),
    means = data.frame(level = as.integer(levels(data$level)), mean = means$response,
                       low = means$asymp.LCL, high = means$asymp.UCL),
    odds = data.frame(first = level_pairs[1, ], second = level_pairs[2, ],
                      odds_ratio = contrasts$odds.ratio, low = contrasts$asymp.LCL,
                      high = contrasts$asymp.UCL, z = contrasts$z.ratio,
                      p_adjusted = contrasts$p.value,
                      smd_paper = log(contrasts$odds.ratio) / sigma(model)),
    variance = data.frame(
      random = sum(get_random_variances(model)), precision = sigma(model),
      fixed = var(as.vector(getME(model, "X") %*% fixef(model)$cond)),
      null_intercept = if (is_error(null_model)) NA_real_ else unname(fixef(null_model)$cond[1]),
      singular = is_singular(model)
    )
  )
}

# Test the factor with clamped instead of squeezed responses, and compute the logit-scale ICC.
analyse_sensitivity <- function(data, terms, nesting) {
  result <- data.frame(structure = nesting, clamped_chi2 = NA_real_, clamped_p = NA_real_,
                       icc_logit = NA_real_)
  clamped_model <- fit_model(data, "y_clamped", terms, nesting)
  if (has_converged(clamped_model)) {
    wald_test <- catch_error(
      car::Anova(clamped_model, type = "II")["level", c("Chisq", "Pr(>Chisq)")]
    )
    if (!is_error(wald_test)) result[c("clamped_chi2", "clamped_p")] <- unlist(wald_test)
  }
  data$logit <- qlogis(data$y)
  linear_model <- fit_model(data, "logit", terms, nesting, gaussian())
  if (has_converged(linear_model)) {
    random_variance <- sum(get_random_variances(linear_model))
    result$icc_logit <- random_variance / (random_variance + sigma(linear_model)^2)
  }
  result
}

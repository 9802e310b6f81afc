# Rscript peers.R TASK FILE.csv: print the elapsed seconds and the estimate of the R implementation.
suppressMessages({library(data.table); library(survival); library(mice)})
arguments <- commandArgs(TRUE)
data <- as.data.frame(fread(arguments[2], stringsAsFactors = TRUE, na.strings = ""))
time_call <- function(expression) system.time(suppressWarnings(expression))[["elapsed"]]

if (arguments[1] == "cox") {  # the design matrix is prebuilt, so its construction is not timed
  x <- as.matrix(data[grep("^x", names(data))])
  seconds <- time_call(fit <- coxph(Surv(data$start, data$stop, data$event) ~ x + offset(data$offset)))
  estimate <- fit$loglik[2]
} else if (arguments[1] == "concordance") {
  seconds <- time_call(result <- concordance(Surv(time, event) ~ risk, data, reverse = TRUE))
  estimate <- result$concordance
} else if (arguments[1] == "score") {
  suppressMessages({library(riskRegression); library(prodlim)})
  seconds <- time_call(result <- Score(list(data$risk, data$other), Hist(time, event) ~ 1, data, times = 3652))
  estimate <- result$AUC$score$AUC[1]
} else {  # mice: one formula per incomplete variable, with rms-style splines
  rcs <- function(x, knots) Hmisc::rcspline.eval(x, knots = knots, inclx = TRUE)
  formulas <- lapply(readLines(arguments[3]), as.formula, env = environment())
  names(formulas) <- vapply(formulas, function(f) all.vars(f)[1], "")
  initial_imputation <- suppressWarnings(mice(data, m = 1, maxit = 0, method = "pmm", formulas = formulas))
  seconds <- time_call(imputation <- mice.mids(initial_imputation, maxit = 1, printFlag = FALSE))
  estimate <- mean(imputation$imp$sbp[[1]])
}
cat(sprintf("%.3f %.12g\n", seconds, estimate))

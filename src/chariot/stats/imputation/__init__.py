"""Multiple imputation of missing predictors."""

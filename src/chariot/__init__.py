"""Development and validation of clinical risk models, including risk under intervention."""

from importlib import import_module
from typing import Any

# Imported lazily, so that each command loads only the libraries it needs.
_EXPORT_MODULES = {
    "InputError": "errors",
    "calibration": "metrics.api",
    "compare_models": "api.comparison",
    "concordance": "stats.concordance",
    "counterfactual_times": "stats.counterfactual",
    "develop": "api.studies",
    "evaluate": "metrics.api",
    "fit_cox": "stats.cox.api",
    "impute": "stats.imputation.mice",
    "load_model": "models.loading",
    "pool": "stats.cox.api",
    "predict": "models.prediction",
    "run_target": "api.studies",
    "sample_size": "stats.sample_size",
    "score": "models.scores",
    "validate": "api.studies",
    "validation_sample_size": "stats.validation_sample_size",
}

__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    """Import and return the public object `name` on first access."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'chariot' has no attribute {name!r}")
    return getattr(import_module(f"chariot.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

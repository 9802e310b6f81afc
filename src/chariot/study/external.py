"""Settings for the external validation of a saved model."""

from datetime import date
from pathlib import Path

from chariot.study.base import FrozenModel, Overrides, Proportion


class ExternalConfig(FrozenModel):
    """The `external` section: the model to validate, the study period and the overlap checks."""

    model: Path | None
    study_start: date | None
    study_end: date | None
    may_overlap: bool
    same_ids: bool | None
    development_patients: Path | None
    compare_with: Path | None
    recalibration_share: Proportion

    def build_overrides(self, is_generated: bool) -> Overrides:
        """Return the settings that apply the external validation's dates to cohort extraction.

        If the data are simulated (`is_generated`), the end date also applies to the simulation.
        """
        date_overrides = self.model_dump(include={"study_start", "study_end"}, exclude_none=True)
        synthetic_overrides = (
            {"study_end": self.study_end} if is_generated and self.study_end else {}
        )
        return {"extraction": date_overrides, "synthetic": synthetic_overrides}

    @property
    def model_file(self) -> Path | None:
        """The path of the model's file; None if `model` is unset or names a published score."""
        return self.model if self.model and self.model.is_file() else None

    @property
    def reference_release_directory(self) -> Path | None:
        """The directory of the development study's results, to compare the validation with.

        It is `compare_with`, or else the directory of the model file, or None.
        """
        return self.compare_with or (self.model_file and self.model_file.parent)

    @property
    def development_fit_directory(self) -> Path | None:
        """The directory that lists the patients used to develop the model, or None if unknown.

        It is used to check for overlap with the validation cohort. The setting
        `development_patients` is the development study's directory. If it is unset, that directory
        is inferred from the model file's path, so the result may not exist.
        """
        if self.development_patients:
            return self.development_patients / "results/patient_level/main/fitted"
        path = self.model_file
        return path and path.absolute().parent.parent / "patient_level/main/fitted"

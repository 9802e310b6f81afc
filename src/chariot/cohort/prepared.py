"""The validated patients, exposure changes and visits of one separately modelled patient group."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from chariot.cohort.patients import Cohort
from chariot.study.step_configs import CohortConfig

TABLE_NAMES = ("patients", "changes", "visits")


@dataclass(frozen=True)
class PreparedCohort:
    """The paths or buffers of a group's validated tables, which are read on demand."""

    patients: Path | pa.Buffer
    changes: Path | pa.Buffer
    visits: Path | pa.Buffer

    @classmethod
    def from_directory(cls, directory: Path) -> PreparedCohort:
        return cls(*(directory / f"{name}.parquet" for name in TABLE_NAMES))

    def read_cohort(self, study: CohortConfig, extra_columns: Iterable[str] = ()) -> Cohort:
        """Read the outcome, the predictors, the exposure changes and any `extra_columns` found."""
        patients = self.read_columns({"time", "event", *study.columns, *extra_columns})
        changes = pq.read_table(self.changes).to_pandas()
        incomplete = frozenset(name for name, values in patients.items() if values.hasnans)
        return Cohort(patients, changes, study.model.exposures, incomplete)

    def read_columns(self, names: Iterable[str]) -> pd.DataFrame:
        """Read the patient columns in `names` that exist, one at a time to limit peak memory."""
        file = pq.ParquetFile(self.patients)
        names = set(names)
        # Keep text in Arrow's string type, and use the default conversion for other types.
        types_mapper = {pa.string(): pd.ArrowDtype(pa.string())}.get
        columns = {
            name: file.read([name], use_threads=False)[0].to_pandas(types_mapper=types_mapper)
            for name in file.schema_arrow.names
            if name in names
        }
        return pd.DataFrame(columns, copy=False)

    def read_visits(self, after_day: int, until_day: int) -> pd.DataFrame:
        """Read only the visits with `after_day` < day <= `until_day`, to limit memory use."""
        filters = [("day", ">", after_day), ("day", "<=", until_day)]
        return pq.read_table(self.visits, filters=filters).to_pandas()

    @property
    def has_changes(self) -> bool:
        """Whether any patient has an exposure change after day 0, the start of follow-up."""
        days = pq.read_table(self.changes, columns=["day"])["day"].to_numpy()
        return bool((days != 0).any())

    @property
    def has_competing_events(self) -> bool:
        """Whether any patient's `event` is 2, the code of a competing event."""
        return bool(self.read_columns(["event"])["event"].eq(2).any())


def load_cohorts(directory: Path) -> dict[str, PreparedCohort]:
    """Return the tables in each subdirectory of `directory`, by patient group name."""
    return {path.name: PreparedCohort.from_directory(path) for path in directory.glob("*/")}

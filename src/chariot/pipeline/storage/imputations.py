"""Storage of multiple imputations as Parquet files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from chariot.files import write_atomically
from chariot.names import build_file_stems
from chariot.stats.imputation.mice import ImputedValues


def save_imputations(imputations: Iterable[ImputedValues], directory: Path) -> None:
    """Write each imputation's imputed values and convergence trace to `directory/chainNNNN/`.

    NNNN is the imputation's index in its batch. Each incomplete variable gets a file
    `cells_*.parquet`, with the row numbers of its missing values and the values imputed for them.
    """
    for index, imputation in enumerate(imputations):
        variables = list(imputation.values_by_variable)
        tables = {}
        for variable, stem in zip(variables, build_file_stems(variables), strict=True):
            values = imputation.values_by_variable[variable]
            rows = values.index.astype(np.int32)
            tables[f"cells_{stem}"] = pd.DataFrame({"row": rows, variable: values.array})
        tables["trace"] = imputation.trace
        for name, table in tables.items():
            path = directory / f"chain{index:04d}" / f"{name}.parquet"
            with write_atomically(path) as temporary_path:
                # Dictionary encoding compresses repeated values. Row numbers do not repeat, so the
                # first column is left out.
                table.to_parquet(
                    temporary_path, index=False, use_dictionary=list(table.columns[1:])
                )


def load_imputations(directory: Path) -> StoredImputations:
    """Return the imputations that `save_imputations` wrote to `directory`, in order."""
    return StoredImputations(sorted(directory.glob("chain*")))


class StoredImputations(Sequence[ImputedValues]):
    """Lazy sequence of saved imputations; each is read from disk on access."""

    def __init__(self, paths: list[Path]) -> None:
        """Store the directory of each imputation."""
        self._paths = paths

    def __add__(self, other: StoredImputations) -> StoredImputations:
        return StoredImputations(self._paths + other._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        """Read imputation `index`: each variable's imputed values by row, and the MICE trace."""
        directory = self._paths[index]
        # Each `cells_*` file has two columns: `row`, and one variable's imputed values.
        tables = [
            pd.read_parquet(path).set_index("row") for path in sorted(directory.glob("cells_*"))
        ]
        values_by_variable = {table.columns[0]: table.iloc[:, 0] for table in tables}
        return ImputedValues(values_by_variable, pd.read_parquet(directory / "trace.parquet"))

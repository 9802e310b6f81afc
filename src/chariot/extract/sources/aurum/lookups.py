"""Load the CPRD Aurum tables that are not per patient: code dictionaries and practices."""

import pyarrow as pa

from chariot.errors import InputError
from chariot.extract.codelists.definitions import CodelistKind
from chariot.extract.codelists.resolver import DICTIONARY_TABLES, Vocabulary
from chariot.extract.database import ROWS_READ, Database, RowCounts, fetch_scalar, store_table
from chariot.extract.sources.aurum.delivery import AurumDelivery
from chariot.extract.sources.aurum.layouts import LOOKUP_TABLES, REGIONS
from chariot.extract.sources.aurum.reader import read_table
from chariot.study.extraction import ExtractionConfig

MAX_LOOKUP_BYTES = 10**5


class AurumVocabulary(Vocabulary):
    """The medical and drug code dictionaries in a delivery (a raw CPRD Aurum extract)."""

    code_systems = ("medcodeid", "prodcodeid")
    is_complete = True

    def __init__(self, database: Database, delivery: AurumDelivery) -> None:
        super().__init__(database, delivery.directory)
        self._delivery = delivery

    def has_dictionary(self, kind: CodelistKind) -> bool:
        """Return whether the raw data include the medical or drug code dictionary for `kind`."""
        return bool(self._delivery.files[DICTIONARY_TABLES[kind]])

    def load_dictionary(self, kind: CodelistKind) -> None:
        """Load the medical or drug code dictionary (`kind`). Raise InputError if it has no file."""
        table = DICTIONARY_TABLES[kind]
        if not (files := self._delivery.files[table]):
            _, example_file_name = LOOKUP_TABLES[table]
            raise InputError(
                f"{self._delivery.directory} has no {table.replace('_', ' ')}, named like "
                f"{example_file_name}, which the codelists need"
            )
        store_table(self.database, table, read_table(table, files, RowCounts()))


def store_practices(
    database: Database, config: ExtractionConfig, delivery: AurumDelivery, counts: RowCounts
) -> None:
    """Create the table `practices`: each practice's id, last collection date (lcd) and region.

    If a practice has several rows, the one with the latest lcd is used. The numbers of rows read,
    duplicate rows and unnamed regions are added to `counts`, for the data quality report.
    """
    rows = read_table("practice", delivery.files["practice"], counts)
    store_table(database, "practice", rows)
    region_names = _read_region_names(config, delivery)
    schema = pa.schema({"region_id": pa.int64(), "name": pa.string()})
    store_table(
        database,
        "regions",
        pa.table([list(region_names), list(region_names.values())], schema=schema),
    )
    # arg_max takes the region from the row with the latest lcd. A tie gives the highest region id.
    database.execute("""
        CREATE TABLE practices AS
        SELECT pracid, lcd, region_id, name AS region
        FROM (
            SELECT pracid, max(lcd) AS lcd,
                arg_max(region, (coalesce(lcd, '-infinity'), region)) AS region_id
            FROM practice WHERE pracid IS NOT NULL GROUP BY pracid
        ) LEFT JOIN regions USING (region_id)""")
    counts["practice", ROWS_READ] += len(rows)
    duplicate_count = len(rows) - fetch_scalar(database, "SELECT count(*) FROM practices")
    counts["practice", "Repeats a practice: the latest collection is kept"] += duplicate_count
    if region_names:
        unnamed_count = fetch_scalar(
            database, "SELECT count(region_id) FROM practices WHERE region IS NULL"
        )
        counts["practice", "Region number has no name: read as empty"] += unnamed_count


def _read_region_names(config: ExtractionConfig, delivery: AurumDelivery) -> dict[int, str]:
    """Return region names by number, from CPRD's Region.txt files.

    CPRD has renumbered the regions between versions of its database, and `REGIONS` lists the names
    in each version. If there is no Region.txt, use the version named by `config.regions`, if set.
    """

    def normalize_name(name: str) -> str:
        """Return a region name in lower case, with single spaces and "and" for "&"."""
        return " ".join(name.lower().replace("&", " and ").split())

    # A name in the file is replaced by its spelling in `REGIONS`, if it has one there.
    canonical_names = {normalize_name(name): name for names in REGIONS.values() for name in names}
    names: dict[int, str] = {}
    for file in delivery.files["region"]:
        with file.open() as stream:
            text = stream.read(MAX_LOOKUP_BYTES).decode("latin-1")
        rows = [[cell.strip() for cell in line.split("\t")] for line in text.split("\n")]
        file_regions = {
            int(row[0]): canonical_names.get(normalize_name(row[1]), row[1])
            for row in rows
            if len(row) > 1 and row[0].isdecimal()
        }
        if not file_regions:
            raise InputError(
                f"{file}: expected a number and a name on each line, separated by a tab"
            )
        if any(names.get(region_id, name) != name for region_id, name in file_regions.items()):
            raise InputError(
                f"{file} disagrees with another Region.txt; keep only the file for this CPRD "
                "release"
            )
        names |= file_regions
    if not names and config.regions:
        return dict(enumerate(REGIONS[config.regions], start=1))
    return {region_id: name for region_id, name in names.items() if region_id and name}

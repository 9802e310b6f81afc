"""The registry of raw record formats: CPRD Aurum files, and OMOP files or databases."""

from collections.abc import Callable, Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from chariot.extract.sources.aurum.delivery import AurumDelivery, find_delivery
from chariot.extract.sources.omop.export import OmopExport, find_export
from chariot.extract.sources.omop.layout import LOOKUP_TABLES
from chariot.study.cohort import DataConfig
from chariot.study.database_url import DataLocation
from chariot.study.step_configs import DerivationConfig

if TYPE_CHECKING:
    from chariot.extract.sources.base import RecordSource


class RecordFormat(NamedTuple):
    """How to list and read the raw records of one format."""

    discover_files: Callable[[DerivationConfig, DataLocation], AurumDelivery | OmopExport]
    # The `RecordSource` subclass, as "module:name", since listing files does not need to import it.
    source_class: str


# The keys are the values of `StudyConfig.record_format`.
RECORD_FORMATS = {
    "aurum": RecordFormat(
        lambda study, location: find_delivery(Path(str(location)), study.extraction),
        "chariot.extract.sources.aurum.source:AurumSource",
    ),
    "omop": RecordFormat(
        lambda study, location: find_export(location, study.data.omop_schema),
        "chariot.extract.sources.omop.source:OmopSource",
    ),
}


def discover_source_files(
    study: DerivationConfig, location: DataLocation
) -> AurumDelivery | OmopExport:
    """List the raw files at `location`, grouped by table."""
    return RECORD_FORMATS[study.record_format].discover_files(study, location)


def open_record_source(study: DerivationConfig, location: DataLocation) -> RecordSource:
    """Return the source that reads the raw records at `location`."""
    source_class = resolve_name(RECORD_FORMATS[study.record_format].source_class)
    return source_class(study.extraction, discover_source_files(study, location))


def fingerprint_database(data: DataConfig, tables: Collection[str] = LOOKUP_TABLES) -> str | None:
    """Hash `tables` in the PostgreSQL database `data.omop`. Return None if the records are files.

    The workflow uses the hash to detect changed data, since a server has no file timestamps.
    """
    url = data.records_location
    if url is None or isinstance(url, Path):
        return None
    from chariot.extract.sources.omop.databases import PostgresDatabase

    export = find_export(url, data.omop_schema)
    return PostgresDatabase(export, url).compute_fingerprint(tables)

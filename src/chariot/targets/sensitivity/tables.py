"""Schemas of the sensitivity result tables."""

from chariot.analyses.schemas import create_measure_schema
from chariot.tables import DetailStructure, SubsetStructure, TableSchema

VARIATIONS = TableSchema("variations", ("variation", "change", "status"))
COMPARISON = create_measure_schema("comparison", "variation").add_structure(
    SubsetStructure(("variation",), ("patients",))
)
DIFFERENCES = create_measure_schema("differences", "variation").add_structure(
    DetailStructure(COMPARISON, ("group", "variation"))
)

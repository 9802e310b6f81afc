"""The columns and types of the OMOP Common Data Model (CDM 5.4) tables that are simulated."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from chariot.synthetic.days import ORIGIN
from chariot.synthetic.keyed_random import Array

# Each entry is `name` or `name:type`. The default type is that of the name's suffix, or else text.
CDM_COLUMNS = {
    "person": """
        person_id gender_concept_id year_of_birth:integer month_of_birth:integer
        day_of_birth:integer birth_datetime race_concept_id ethnicity_concept_id location_id
        provider_id care_site_id person_source_value gender_source_value gender_source_concept_id
        race_source_value race_source_concept_id ethnicity_source_value ethnicity_source_concept_id
    """,
    "location": """
        location_id address_1 address_2 city state zip county location_source_value
        country_concept_id country_source_value latitude:float longitude:float
    """,
    "observation_period": """
        observation_period_id person_id observation_period_start_date observation_period_end_date
        period_type_concept_id
    """,
    "death": """
        person_id death_date death_datetime death_type_concept_id cause_concept_id
        cause_source_value cause_source_concept_id
    """,
    "visit_occurrence": """
        visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime
        visit_end_date visit_end_datetime visit_type_concept_id provider_id care_site_id
        visit_source_value visit_source_concept_id admitted_from_concept_id
        admitted_from_source_value discharged_to_concept_id discharged_to_source_value
        preceding_visit_occurrence_id
    """,
    "condition_occurrence": """
        condition_occurrence_id person_id condition_concept_id condition_start_date
        condition_start_datetime condition_end_date condition_end_datetime condition_type_concept_id
        condition_status_concept_id stop_reason provider_id visit_occurrence_id visit_detail_id
        condition_source_value condition_source_concept_id condition_status_source_value
    """,
    "measurement": """
        measurement_id person_id measurement_concept_id measurement_date measurement_datetime
        measurement_time measurement_type_concept_id operator_concept_id value_as_number:float
        value_as_concept_id unit_concept_id range_low:float range_high:float provider_id
        visit_occurrence_id visit_detail_id measurement_source_value measurement_source_concept_id
        unit_source_value unit_source_concept_id value_source_value measurement_event_id
        meas_event_field_concept_id
    """,
    "observation": """
        observation_id person_id observation_concept_id observation_date observation_datetime
        observation_type_concept_id value_as_number:float value_as_string value_as_concept_id
        qualifier_concept_id unit_concept_id provider_id visit_occurrence_id visit_detail_id
        observation_source_value observation_source_concept_id unit_source_value
        qualifier_source_value value_source_value observation_event_id obs_event_field_concept_id
    """,
    "procedure_occurrence": """
        procedure_occurrence_id person_id procedure_concept_id procedure_date procedure_datetime
        procedure_end_date procedure_end_datetime procedure_type_concept_id modifier_concept_id
        quantity:integer provider_id visit_occurrence_id visit_detail_id procedure_source_value
        procedure_source_concept_id modifier_source_value
    """,
    "drug_exposure": """
        drug_exposure_id person_id drug_concept_id drug_exposure_start_date
        drug_exposure_start_datetime drug_exposure_end_date drug_exposure_end_datetime
        verbatim_end_date drug_type_concept_id stop_reason refills:integer quantity:float
        days_supply:integer sig route_concept_id lot_number provider_id visit_occurrence_id
        visit_detail_id drug_source_value drug_source_concept_id route_source_value
        dose_unit_source_value
    """,
    "concept": """
        concept_id concept_name domain_id:text vocabulary_id:text concept_class_id:text
        standard_concept concept_code valid_start_date valid_end_date invalid_reason
    """,
    "concept_relationship": """
        concept_id_1:integer concept_id_2:integer relationship_id:text valid_start_date
        valid_end_date invalid_reason
    """,
    "concept_ancestor": """
        ancestor_concept_id descendant_concept_id min_levels_of_separation:integer
        max_levels_of_separation:integer
    """,
}
ARROW_TYPES = {
    "id": pa.int64(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
}

# Dates are caltimes. A scalar is a constant column. NaN and masked values become null.
CdmFields = Mapping[str, Array | int | str]


def build_cdm_table(name: str, fields: CdmFields) -> pa.Table:
    """Build the CDM table `name` with its full schema; columns absent from `fields` are null."""
    row_count = next(len(values) for values in fields.values() if isinstance(values, np.ndarray))
    columns = {}
    for field in CDM_COLUMNS[name].split():
        # An entry is `name` or `name:type`. The default type follows from the name's suffix.
        column, _, type_name = field.partition(":")
        arrow_type = ARROW_TYPES.get(type_name or column.rpartition("_")[2], pa.string())
        values = fields.get(column)
        if values is None:
            columns[column] = pa.nulls(row_count, arrow_type)
            continue
        array = values if isinstance(values, np.ndarray) else np.full(row_count, values)
        # Dates are given as days since `ORIGIN`.
        array = ORIGIN + array if arrow_type == pa.date32() else array
        columns[column] = pa.array(array, from_pandas=True).cast(arrow_type)
    return pa.table(columns)

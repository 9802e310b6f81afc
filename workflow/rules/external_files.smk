"""Files outside the workflow on which external validation depends."""


def list_model_files(wildcards):
    """Return the paths of the saved model and, if available, of its development cohort's files.

    Those files identify patients who are in both the development data and the external data.
    """
    fit_directory = STUDY.external.development_fit_directory
    patterns = (
        ("*/equation.json", "*/split.parquet", "../prepared/*/patients.parquet")
        if fit_directory
        else ()
    )
    return [
        *filter(None, [STUDY.external.model_file]),
        *(path for pattern in patterns for path in sorted(fit_directory.glob(pattern))),
    ]


def list_earlier_tables(wildcards):
    """Return the CSV result tables of an earlier study, to compare with the external results."""
    release = STUDY.external.reference_release_directory
    return sorted(release.glob("tables/*.csv")) if release else []


# These files are tracked as params, since Snakemake might regenerate them if they were inputs.
fingerprint_model_files = track_files(list_model_files)
fingerprint_earlier_tables = track_files(list_earlier_tables)

"""Tests of splitting the extraction of a delivery (raw CPRD files) into workflow jobs."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import yaml
from extract.aurum_builder import CODES, OBSERVATION_FILE, build_aurum_study
from extract.test_delivery_sets import TREATED, write_delivery_in_sets

from chariot.extract.pipeline import merge_shards
from chariot.extract.shards import extract_shard
from chariot.extract.sources.aurum.delivery import find_delivery
from chariot.extract.sources.aurum.source import AurumSource
from chariot.files import RESOURCE_DIRECTORY


@pytest.mark.slow
def test_change_reruns_only_dependent_jobs(tmp_path, delivery):
    """A changed raw file is read again by one job; a changed definition rereads no raw file.

    scan_delivery jobs each read one batch of raw files, and derive_cohort computes the variables.
    """
    study_directory = tmp_path / "study"
    study_directory.mkdir()
    (codelist := tmp_path / "af.csv").write_text(f"medcodeid\n{CODES['edh_af']}\n")

    def count_jobs(*options, **overrides):
        """Run Snakemake with extraction `overrides`; count scan_delivery and derive_cohort jobs."""
        settings = {
            "parts_per_job": 4,
            "codelists": {"files": {"edh_af": str(codelist)}},
        } | overrides
        config = {"data": {"delivery": str(delivery)}, "extraction": settings}
        (study_directory / "mine.yaml").write_text(yaml.safe_dump(config))
        arguments = ["results/patient_level/main/cohort/patients.parquet", "--cores", "1", *options]
        arguments += ["-s", RESOURCE_DIRECTORY / "Snakefile", "--configfile", "mine.yaml"]
        arguments += ["--allowed-rules", "scan_delivery", "derive_cohort", "extract_cohort"]
        result = subprocess.run(
            [sys.executable, "-m", "snakemake", *arguments],
            cwd=study_directory,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        rule_names = re.findall(
            r"rule (scan_delivery|derive_cohort):", result.stdout + result.stderr
        )
        return dict(Counter(rule_names))

    # The first run reads all five batches.
    assert count_jobs() == {"scan_delivery": 5, "derive_cohort": 1}
    # A memory limit cannot change the results, but the treatment episode length and a codelist can.
    assert count_jobs("--dry-run", memory_limit="8GB") == {}
    assert count_jobs("--dry-run", episode_days=90) == {"derive_cohort": 1}
    codelist.write_text(f"medcodeid\n{CODES['edh_ra']}\n")
    assert count_jobs() == {"derive_cohort": 1}
    # Editing, adding or removing a raw file rereads only the batch that it belongs to.
    with (delivery / OBSERVATION_FILE).open("a") as file:
        file.write("\n")
    os.utime(delivery / OBSERVATION_FILE, (0, 0))  # as if replaced from an older archive
    assert count_jobs() == {"scan_delivery": 1, "derive_cohort": 1}
    added_path = shutil.copy(
        delivery / OBSERVATION_FILE, delivery / OBSERVATION_FILE.replace("001", "002")
    )
    assert count_jobs() == {"scan_delivery": 1, "derive_cohort": 1}
    added_path.unlink()
    assert count_jobs() == {"scan_delivery": 1, "derive_cohort": 1}
    # A file with a new name prefix forms its own batch, so removing it rereads nothing.
    added_path = shutil.copy(delivery / OBSERVATION_FILE, delivery / f"another_{OBSERVATION_FILE}")
    assert count_jobs() == {"scan_delivery": 1, "derive_cohort": 1}
    added_path.unlink()
    assert count_jobs() == {"derive_cohort": 1}


@pytest.mark.parametrize("batch_size", [1, 2, 10])
def test_removing_one_file_changes_exactly_one_batch(tmp_path, batch_size):
    """Each workflow job reads one batch of raw files, so only one job should need to rerun.

    The data are nine identical patients, split over many files. `parts` lists each (table, file).
    """
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9)
    settings = build_aurum_study(delivery).extraction
    full_delivery = find_delivery(delivery, settings)
    before = full_delivery.group_into_batches(batch_size)
    # Every file is in exactly one batch.
    assert sorted(part for batch in before.values() for part in batch) == sorted(
        full_delivery.get_part_name(file) for _, file in full_delivery.parts
    )
    assert max(map(len, before.values())) <= batch_size
    for _, file in full_delivery.parts:
        moved_path = file.path.rename(tmp_path / "removed")
        after = find_delivery(delivery, settings).group_into_batches(batch_size)
        moved_path.rename(file.path)
        assert sum(before.get(name) != after.get(name) for name in before | after) == 1


def test_batching_and_sharding_give_identical_files(tmp_path):
    """The six output files do not depend on batching the input files or sharding the patients.

    The raw data are nine identical patients (`TREATED`), split over many files.
    """
    delivery = write_delivery_in_sets(tmp_path / "delivery", [TREATED] * 9)
    settings = build_aurum_study(delivery).extraction
    delivery_files = find_delivery(delivery, settings)
    source = AurumSource(settings, delivery_files)

    def extract_file_contents(directory, batches, shard_count=1):
        """Read each batch of files, extract and merge the shards, and return each file's bytes."""
        for name, file_names in batches.items():
            source.scan_parts(file_names, directory / name)  # converts the raw files to Parquet
        shards = [directory / f"shard{shard_index}" for shard_index in range(shard_count)]
        for shard_index, shard in enumerate(shards):
            extract_shard(
                source,
                [directory / name for name in batches],
                output_directory=shard,
                threads=1,
                shard_index=shard_index,
                shard_count=shard_count,
            )
        merge_shards(source, shards, directory)
        return {path.name: path.read_bytes() for path in directory.glob("*.parquet")}

    expected = extract_file_contents(tmp_path / "unsplit", {"all": source.parts})
    assert len(expected) == 6
    batches = delivery_files.group_into_batches(batch_size=2)
    assert extract_file_contents(tmp_path / "split", batches, shard_count=3) == expected

"""The generator overwrites only files that it wrote."""

import os
import re

import pytest

from chariot.directories import INVENTORY_FILENAME
from chariot.errors import InputError
from chariot.files import list_files
from chariot.synthetic.delivery import write_delivery
from chariot.synthetic.omop import write_omop
from chariot.synthetic.output import DELIVERY_PATTERN


@pytest.mark.parametrize("has_inventory", [True, False])
@pytest.mark.parametrize("write", [write_delivery, write_omop])
def test_directory_with_user_file_is_not_overwritten(make_config, tmp_path, write, has_inventory):
    """A user's file blocks regeneration until it is removed.

    The file must be detected even without the inventory (the generator's list of its own files).
    """
    directory = tmp_path / "records"
    write(make_config(people=20), directory)
    (path := directory / "analysis.R").write_text("user content")
    if not has_inventory:
        (directory / INVENTORY_FILENAME).unlink()
        os.utime(path, (0, 0))  # detected even if it is older than the generated files
    with pytest.raises(InputError, match=r"move analysis\.R$"):
        write(make_config(people=30), directory)
    assert path.read_text() == "user content"
    path.unlink()
    write(make_config(people=30), directory)
    assert '"people": 30' in (directory / "SYNTHETIC.md").read_text()


@pytest.mark.parametrize("layout", [2021, 2024])
@pytest.mark.parametrize("has_misleading_names", [True, False])
def test_delivery_pattern_matches_all_files_in_each_layout(
    make_config, tmp_path, layout, has_misleading_names
):
    """`DELIVERY_PATTERN` matches the name of every synthetic raw CPRD file (a "delivery").

    The only exception is the inventory, in which the generator lists the files that it wrote.
    `layout` is the year of CPRD's file format. `anomalies` adds files with unusual names.
    """
    anomalies = {"misleading_names": has_misleading_names, "spreadsheet_codelist": True}
    delivery = {"layout": layout, "packaging": "mixed", "traps": anomalies}
    write_delivery(make_config(people=20, delivery=delivery), tmp_path / "records")
    names = list_files(tmp_path / "records")
    assert {name for name in names if not re.fullmatch(DELIVERY_PATTERN, name)} == {
        INVENTORY_FILENAME
    }

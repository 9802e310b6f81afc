"""Reading R's data frames from .rds and .RData files, and R's attributes from Parquet files.

The rdata package's own converter drops unknown classes, so this module reads the parser's tree.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rdata.parser import (
    DEFAULT_ALTREP_MAP,
    CharFlags,
    RData,
    RObject,
    RObjectInfo,
    RObjectType,
    parse_data,
    parse_file,
)

from chariot.errors import InputError
from chariot.io.column_attributes import (
    DURATION_TYPE_MESSAGE,
    NESTED_TYPE_MESSAGE,
    SECONDS_PER_DAY,
    Code,
    ColumnAttributes,
    build_value_labels,
    convert_seconds,
    normalize_code,
)
from chariot.io.frame_source import ColumnSource, StoredColumn
from chariot.io.source import ColumnMatcher, TableSource, select_matching_table

# Large metadata is compressed into a raw vector (type 24), which rdata cannot parse.
RAW_VECTOR_PATTERN = rb"A\n(?:2\n\d+\n\d+|3\n\d+\n\d+\n\d+\n\S+)\n24\n\d+\n(.*)"


SECONDS_PER_UNIT = {
    "secs": 1,
    "mins": 60,
    "hours": 3600,
    "days": SECONDS_PER_DAY,
    "weeks": 7 * SECONDS_PER_DAY,
}
# A numeric vector must have one of these classes, if it has any. Subclasses inherit the meaning.
SUPPORTED_CLASSES = {
    *("factor", "difftime", "Duration", "Date", "POSIXct", "integer64"),
    *("haven_labelled", "labelled", "units", "impute", "ts", "table"),
}
NEUTRAL_CLASSES = {"AsIs", "array", "double", "integer", "logical", "matrix", "numeric"}
NUMERIC_TYPES = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL)


def open_r_file(path: Path, matcher: ColumnMatcher) -> TableSource:
    """Read the data frame in an .rds or .RData file that has the most expected columns."""
    # Override how the rdata package expands one of R's compact (ALTREP) vector representations.
    constructors = {**DEFAULT_ALTREP_MAP, b"deferred_string": _expand_deferred_string}
    try:
        root = RNode.from_tree(parse_file(path, altrep_constructor_dict=constructors))
    except NotImplementedError as error:
        is_unsupported_r_type = str(error).startswith("Type ")  # the rdata package's wording
        if not is_unsupported_r_type:
            raise
        raise InputError(
            f"{path}: the file holds an R type that cannot be read, such as a raw vector; "
            "save the data frame alone, without such columns"
        ) from None
    # An .rds file has one unnamed object, and an .RData file has a list of named objects.
    objects = [("", root)] if "data.frame" in root.classes else root.get_items()
    frames = {name: node for name, node in objects if "data.frame" in node.classes}
    column_counts = {
        name: matcher.count_matches(frame.get_attribute("names")) for name, frame in frames.items()
    }
    frame = frames[select_matching_table(path, column_counts, "data frame")]
    return ColumnSource(str(path), _convert_frame(frame), matcher)


def _expand_deferred_string(state: RObject) -> tuple[RObjectInfo, list[RObject]]:
    """Expand R's lazily stored `as.character(numbers)` into strings, keeping each NA as missing.

    The rdata package's own expansion turns an NA into text.
    """
    info, strings = DEFAULT_ALTREP_MAP[b"deferred_string"](state)
    numeric_vector = state.value[0]  # the argument of `as.character`
    numbers = np.ma.masked_invalid(numeric_vector.value)
    for index in np.flatnonzero(np.ma.getmaskarray(numbers)):
        strings[index].value = None
    return info, strings


def _convert_frame(frame: RNode) -> list[StoredColumn]:
    """Convert each column of an R data frame, applying value labels stored on the frame."""
    row_names = frame.get_attribute("row.names")
    is_compact = len(row_names) == 2 and row_names[0] is None  # stored as c(NA, -row_count)
    row_count = abs(row_names[1]) if is_compact else len(row_names)
    # foreign::read.dta and readstata13 store named sets of value labels in the frame's attribute
    # `label.table`, and the name of each column's set in `val.labels`.
    label_table = frame.attributes.get("label.table")
    label_sets = dict(label_table.get_items()) if label_table else {}
    set_names = frame.get_attribute("val.labels")
    items = frame.get_items()
    columns = []
    if len(set_names) != len(items):  # columns were added or dropped after the import from Stata
        set_names = [None] * len(items)
    for (name, node), set_name in zip(items, set_names, strict=True):
        cells, attributes = convert_column(node, row_count)
        if set_name in label_sets and not attributes.is_factor:
            attributes = replace(attributes, value_labels=read_value_labels(label_sets[set_name]))
        columns.append(StoredColumn(name, cells, attributes))
    return columns


def read_r_metadata(schema: pa.Schema) -> dict[str, ColumnAttributes]:
    """Return each column's R attributes from a Parquet `schema`.

    R's arrow package stores a plain vector's attributes in the schema's metadata, and those of a
    vector with an R class in the metadata of its own field.
    """
    attributes = {}
    columns = dict(_parse_object(schema.metadata[b"r"]).get_items()).get("columns")
    for name, column in columns.get_items() if columns else ():
        if stored_attributes := dict(column.get_items()).get("attributes"):
            attributes[name] = read_r_attributes(dict(stored_attributes.get_items()))
    for field in schema:
        # "arrow.r.vctrs" marks a vector with an R class. Its prototype is an empty vector of that
        # class.
        if (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.r.vctrs":
            prototype = _parse_object(field.metadata[b"ARROW:extension:metadata"])
            unsupported_type = describe_unsupported_class(prototype.classes)
            attributes[field.name] = replace(
                read_r_attributes(prototype.attributes),
                unsupported_type=DURATION_TYPE_MESSAGE
                if "Duration" in prototype.classes
                else unsupported_type,
            )
    return attributes


def _parse_object(serialized: bytes) -> RNode:
    """Parse a serialised R object, decompressing it first if it is wrapped in a raw vector."""
    if match := re.fullmatch(RAW_VECTOR_PATTERN, serialized, re.DOTALL):
        serialized = zlib.decompress(bytes.fromhex(match[1].decode()))
    return RNode.from_tree(parse_data(serialized, extension=".rds"))


@dataclass(frozen=True)
class RNode:
    """A parsed R object, with the default encoding of its strings."""

    source: RObject
    native_encoding: str

    @classmethod
    def from_tree(cls, tree: RData) -> RNode:
        """Return the root object of a parsed R file, with the file's string encoding."""
        # R in the C locale declares ASCII but stores UTF-8 bytes unchanged, so assume UTF-8.
        ascii_names = ("ANSI_X3.4-1968", "US-ASCII")
        use_declared_encoding = tree.extra.encoding not in (None, "", *ascii_names)
        return cls(tree.object, str(tree.extra.encoding) if use_declared_encoding else "utf-8")

    @cached_property
    def attributes(self) -> dict[str, RNode]:
        """The object's R attributes, by name."""
        return dict(self._iter_pairs(self.source.attributes))

    @property
    def classes(self) -> list[str]:
        """The object's R `class` attribute, or an empty list if it has none."""
        return self.get_attribute("class")

    def get_attribute(self, name: str) -> list:
        """Return an atomic attribute's values, or an empty list if it is absent."""
        return list_values(self.attributes.get(name))

    def get_items(self) -> list[tuple[str, RNode]]:
        """Return the elements of a list or a workspace, with their names."""
        # VEC is R's list. A workspace is instead stored as a linked list of (name, value) pairs.
        if self.source.info.type is not RObjectType.VEC:
            return list(self._iter_pairs(self.source))
        names = self.get_attribute("names") or range(1, len(self.source.value) + 1)
        nodes = map(self._create_node, self.source.value)
        return [(str(name), node) for name, node in zip(names, nodes, strict=True)]

    def convert_storage(self) -> pa.Array | None:
        """Return an atomic R vector's raw values, ignoring its class; None for other objects."""
        values = self.source.value
        if self.source.info.type is RObjectType.STR:
            return pa.array([self._decode_string(string) for string in values], pa.string())
        if self.source.info.type not in NUMERIC_TYPES:
            return None
        return pa.array(np.ma.getdata(values), mask=np.ma.getmaskarray(values))

    def _create_node(self, source: RObject) -> RNode:
        """Wrap the child object `source`, following it first if it is a reference to another."""
        return RNode(source.referenced_object or source, self.native_encoding)

    def _iter_pairs(self, pair: RObject | None) -> Iterator[tuple[str, RNode]]:
        """Yield the (name, value) pairs of an R pairlist: a linked list that starts at `pair`."""
        while pair is not None and pair.info.type is RObjectType.LIST:
            # `pair.tag` is an R symbol with the name, and `pair.value` is (value, next pair).
            symbol = self._create_node(pair.tag).source if pair.tag else None
            name = self._decode_string(symbol.value) if symbol else None
            yield name or "", self._create_node(pair.value[0])
            pair = pair.value[1]

    def _decode_string(self, string: RObject) -> str | None:
        """Decode an R string by its encoding flag, or the native encoding. NA becomes None."""
        if string.value is None:
            return None
        # `gp` holds the string's flag bits.
        encoding = "latin-1" if string.info.gp & CharFlags.LATIN1 else self.native_encoding
        encoding = "utf-8" if string.info.gp & CharFlags.UTF8 else encoding
        return string.value.decode(encoding, "backslashreplace")


def list_values(vector: RNode | None) -> list:
    """Return an atomic R vector's values, or an empty list for any other object."""
    values = vector.convert_storage() if vector else None
    return [] if values is None else values.to_pylist()


def read_r_attributes(attributes: dict[str, RNode]) -> ColumnAttributes:
    """Return a column's value labels, missing-value codes, label and unit from its R attributes.

    The attribute names are those of the R packages haven, labelled, sjlabelled, foreign, Hmisc and
    units.
    """
    labels = attributes.get("labels") or attributes.get("value.labels")
    unit = attributes.get("units")
    # The units package stores a fraction. One with a denominator, such as mg/dL, is ignored.
    if unit and "symbolic_units" in unit.classes:
        fraction = dict(unit.get_items())
        unit = None if list_values(fraction["denominator"]) else fraction["numerator"]
    missing_range = list_values(attributes.get("na_range"))
    return ColumnAttributes(
        value_labels=read_value_labels(labels) if labels else {},
        missing_codes=tuple(map(normalize_code, list_values(attributes.get("na_values")))),
        missing_range=(missing_range[0], missing_range[1]) if missing_range else None,
        variable_label=" ".join(map(str, list_values(attributes.get("label")))),
        unit=" ".join(map(str, list_values(unit))),
    )


def read_value_labels(named_codes: RNode) -> dict[Code, str]:
    """Convert a named R vector, as in `c(No = 0, Yes = 1)`, to a mapping from code to label."""
    labels = named_codes.get_attribute("names")
    return build_value_labels(zip(list_values(named_codes), labels, strict=False))


def describe_unsupported_class(classes: list[str]) -> str | None:
    """Return text that completes "column x holds ..." if the R class is unsupported, else None."""
    if SUPPORTED_CLASSES.isdisjoint(classes) and not NEUTRAL_CLASSES.issuperset(classes):
        return f"the R class {classes[0]}; convert it to a plain number, text or a factor"
    return None


def convert_column(column: RNode, row_count: int) -> tuple[pa.Array, ColumnAttributes]:
    """Convert an R data frame's column to an Arrow array and its attributes, by its R class."""
    attributes = read_r_attributes(column.attributes)
    classes = column.classes
    raw_values = column.convert_storage()  # the underlying numbers or strings, ignoring the class
    # A list has no raw values, and a matrix has more than one value per row.
    if raw_values is None or len(raw_values) != row_count:
        unsupported_type = describe_unsupported_class(classes) or NESTED_TYPE_MESSAGE
        return pa.nulls(row_count), ColumnAttributes(unsupported_type=unsupported_type)
    if pa.types.is_string(raw_values.type):
        return raw_values, attributes
    if "factor" in classes:
        levels = pa.array(column.get_attribute("levels"), pa.string())
        ordered_levels = tuple(levels.drop_null().to_pylist())
        attributes = replace(attributes, is_factor=True, levels=ordered_levels)
        # R numbers a factor's levels from 1.
        return levels.take(pc.subtract(raw_values, 1)), attributes
    # bit64 stores each integer in the bytes of a double, with the minimum int64 as NA.
    if "integer64" in classes:
        integers = np.asarray(column.source.value, np.float64).view(np.int64)
        return pa.array(integers, mask=integers == np.iinfo(np.int64).min), attributes
    numbers = raw_values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if "difftime" in classes or "Duration" in classes:  # lubridate's Duration is in seconds
        seconds = numbers * SECONDS_PER_UNIT[attributes.unit or "secs"]
        return convert_seconds(seconds, pa.duration("us")), attributes
    if "Date" in classes:
        return convert_seconds(numbers * SECONDS_PER_DAY, pa.date32()), attributes
    if "POSIXct" in classes:
        time_zone = next(iter(column.get_attribute("tzone")), None) or "UTC"
        return convert_seconds(numbers, pa.timestamp("us", time_zone)), attributes
    return raw_values, replace(attributes, unsupported_type=describe_unsupported_class(classes))

"""What a Delta table may demand of its writers.

A pipeline adds whole files as Spark wrote them. That is all that a change data feed, deletion
vectors or an append-only table need. It checks and computes nothing on the table's behalf, so a
table that demands that is refused.
"""

import json
from collections.abc import Iterator

from deltalake import DeltaTable, TableFeatures
from pyspark.sql.types import ArrayType, DataType, MapType, StructField, StructType

from headrace.errors import HeadraceError

# A protocol may list a feature that no column or property uses. The uses are looked for below.
_KNOWN_FEATURES = {
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "checkpointProtection",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "invariants",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_IDENTITY_WRITER_VERSION = 6  # It implies identityColumns, and lists no features.
_COLUMN_RULES = {
    "delta.generationExpression": "the generated column",
    "delta.identity.start": "the identity column",
    "delta.invariants": "an invariant on",
}
_LENGTH_LIMIT = "__CHAR_VARCHAR_TYPE_STRING"
_TYPE_FEATURES = {
    "timestamp_ntz": ("timestampNtz", TableFeatures.TimestampWithoutTimezone),
    "variant": ("variantType", TableFeatures.VariantType),
}


def schema_of(table: DeltaTable) -> StructType:
    return StructType.fromJson(json.loads(table.schema().to_json()))


def check_upheld(table: DeltaTable, rows: StructType) -> None:
    if demand := next(_demands(table, rows), None):
        raise HeadraceError(
            f"the table has {demand}, which the pipeline cannot uphold; write to a new path"
        )


def is_append_only(table: DeltaTable) -> bool:
    return table.metadata().configuration.get("delta.appendOnly", "").lower() == "true"


def allow_types(table: DeltaTable, schema: StructType) -> None:
    """Add to the table's protocol what the schema's types need."""
    present = table.protocol().writer_features or ()
    used = {field.dataType.typeName() for _, field in _nested_fields(schema)}
    for kind, (name, feature) in _TYPE_FEATURES.items():
        if kind in used and name not in present:
            table.alter.add_feature(feature, allow_protocol_versions_increase=True)


def _demands(table: DeltaTable, rows: StructType) -> Iterator[str]:
    properties, protocol = table.metadata().configuration, table.protocol()
    for key in properties:
        if key.startswith("delta.constraints."):
            yield f"the constraint {key.removeprefix('delta.constraints.')}"
    if properties.get("delta.columnMapping.mode", "none") != "none":
        yield "column mapping"

    # Rows that come from a column with the same limit already keep to it.
    limits = {name: field.metadata.get(_LENGTH_LIMIT) for name, field in _nested_fields(rows)}
    for name, field in _nested_fields(schema_of(table)):
        yield from (
            f"{rule} {name}" for key, rule in _COLUMN_RULES.items() if key in field.metadata
        )
        if field.metadata.get(_LENGTH_LIMIT) not in (None, limits.get(name)):
            yield f"a limit on the length of {name}"
        if not field.nullable:
            yield f"{name} NOT NULL"

    for feature in sorted(set(protocol.writer_features or ()) - _KNOWN_FEATURES):
        yield f"the feature {feature}"
    if protocol.min_writer_version == _IDENTITY_WRITER_VERSION:
        yield "the feature identityColumns"


def _nested_fields(kind: DataType, path: str = "") -> Iterator[tuple[str, StructField]]:
    """Every field at any depth, with its path. The parts of arrays and maps count as fields."""
    fields: list[StructField] = []
    if isinstance(kind, StructType):
        fields = kind.fields
    elif isinstance(kind, ArrayType):
        fields = [StructField("element", kind.elementType, kind.containsNull)]
    elif isinstance(kind, MapType):
        fields = [
            StructField("key", kind.keyType),
            StructField("value", kind.valueType, kind.valueContainsNull),
        ]
    for field in fields:
        yield path + field.name, field
        yield from _nested_fields(field.dataType, f"{path}{field.name}.")

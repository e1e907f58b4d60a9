"""What users declare about fields: which declaration applies, and how options are combined."""

from dataclasses import replace

from diskreplay.errors import SchemaError
from diskreplay.fields.field import Field
from diskreplay.fields.roles import Roles
from diskreplay.fields.schema import Options, Schema, names_under_next, successor_names
from diskreplay.fields.tree import is_under


def declaration(options: Options, name: str) -> Field:
    """What was declared for a field: by its name, a name above it, or the `X` of a `next_X`."""
    roles = Roles(options.roles, [name])
    best, found = "", Field()
    for prefix, declared in options.declared.items():
        for candidate in [prefix, *successor_names(prefix, roles), *names_under_next(prefix)]:
            closer = len(candidate) > len(best) or (candidate == prefix == best)
            if is_under(name, candidate) and closer:
                best, found = candidate, declared
    nested = any(prefix.startswith("info/") for prefix in options.declared)
    if name == "info" and not nested and found.dtype is None and found.shape is None:
        return replace(found, dtype="json")
    return found


def merge_options(stored: Schema, given: Options) -> Options:
    """The options of a store that is opened again. It is an error to contradict fixed ones."""
    options = stored.options
    if not stored.fixed:
        return Options(
            {**options.declared, **given.declared},
            {**options.roles, **given.roles},
            options.detect_resets and given.detect_resets,
        )
    for role, name in given.roles.items():
        if (known := stored.roles.names.get(role)) != name:
            raise SchemaError(f"the store's {role} is {known!r}; roles cannot change to {name!r}")
    if options.detect_resets and not given.detect_resets:
        raise SchemaError("the store was made with detect_resets=True, which cannot change")
    for prefix in given.declared:
        if not stored.roles.under(prefix):
            raise SchemaError(f"field {prefix!r} is not in the store: {list(stored.codecs)}")
        for name in stored.roles.under(prefix):
            _check_declaration(name, declaration(given, name), stored.codecs[name].field, options)
    return options


def _check_declaration(name: str, wanted: Field, stored: Field, options: Options) -> None:
    compressed = stored.compress or declaration(options, name).compress
    if (
        (wanted.dtype is not None and str(wanted.dtype) != str(stored.dtype))
        or (wanted.shape is not None and wanted.shape != (stored.shape or ()))
        or (wanted.compress and wanted.compress != compressed)
        or wanted.quality not in (None, stored.quality)
    ):
        raise SchemaError(f"field {name!r} is stored as {stored}, and cannot change to {wanted}")


def inherited(options: Options, source: Schema) -> Options:
    """The options of a new store whose first rows come from another."""
    declared = {}
    for name, stored in source.fields().items():
        # Undeclared, `info` would default to JSON, whatever the source has.
        own = declaration(options, name) if name != "info" or name in options.declared else Field()
        recompresses = own.compress and (own.compress != stored.compress or own.quality)
        declared[name] = Field(
            stored.dtype if own.dtype is None else own.dtype,
            stored.shape if own.shape is None else own.shape,
        ).stored_like(own if recompresses else stored)
    roles = {**source.options.roles, **options.roles}
    detect_resets = options.detect_resets and source.options.detect_resets
    return Options({**options.declared, **declared}, roles, detect_resets)

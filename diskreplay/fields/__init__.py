"""One codec for each kind of value, and the schema that puts them together."""

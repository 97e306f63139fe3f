"""Tools that are generated from the operations of an OpenAPI 3 document."""

"""Tables that come back with their translations: CSV, TSV, workbooks and JSON."""

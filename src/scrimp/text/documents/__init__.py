"""Text as people ship it: sentences, placeholders, capitals and terms."""

"""Files that hold both sides of each pair: TSV, CSV, JSON Lines and TMX, all read as streams."""

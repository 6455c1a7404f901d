"""Translation as a `Task`, and the assembly of a run that trains it."""

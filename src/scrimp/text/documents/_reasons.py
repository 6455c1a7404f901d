"""Why a line needs a person's eye. Each is a sentence without its capital and full stop."""

# What scrimp had to do.
PLACED = "a placeholder, tag, number or code was put back by alignment, so check its place"
COPIED = "text with characters that the model lacks was copied as it is"
TERM = "a glossary term was put in, so check the grammar around it"
LOOP = "a repetition was cut"
EMPTY = "the model wrote nothing for a sentence, so its source was copied"
IN_PARTS = "a sentence is too long for the model, and was translated in parts"

# What is wrong with the model's own output.
SHORT = "a translation is far shorter than its source"
LONG = "a translation is far longer than its source"
CUT = "a translation was cut off at the limit of its length"
NO_LETTER = "a translation has no letter"
ADDED_NUMBER = "a translation has a number that its source lacks"
ADDED_CODE = "a translation has a placeholder, tag or code that its source lacks"
UNSPELLED = "a translation has lost a character that the model cannot spell"
UNCHANGED = "the model wrote a sentence's source again"
UNSURE = "the model is unsure of a short text's translation"
MAYBE_A_PATH = "words with a slash between them were translated, so check that they are no path"

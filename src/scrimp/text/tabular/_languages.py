"""The codes and the names by which columns refer to languages.

This table decides whether a first row is a header, and which columns a run reads. A resume must
decide the same, so a change to it needs new `TextRules`, and it cannot follow a library's releases.
Nor would all of the registry do for guessing: Label, Even and Bench are languages too. A name that
is known to be a language's is looked up with `text/_language_names.py`.
"""

# ISO 639-1, then 639-2 or 639-3, then the name in English and perhaps in the language itself.
_NAMED = """
af afr afrikaans, am amh amharic, ar ara arb arabic, az aze azerbaijani, be bel belarusian,
bg bul bulgarian, bn ben bengali, bs bos bosnian, ca cat catalan, cs ces cze czech, cy cym welsh,
da dan danish dansk, de deu ger german deutsch, el ell gre greek, en eng english englisch anglais,
eo epo esperanto, es spa spanish español, et est estonian, eu eus basque, fa fas pes persian farsi,
fi fin finnish suomi, fr fra fre french français, ga gle irish, gl glg galician, gu guj gujarati,
ha hau hausa, he heb hebrew, hi hin hindi, hr hrv croatian, hu hun hungarian magyar,
hy hye armenian, id ind indonesian, ig ibo igbo, is isl icelandic, it ita italian italiano,
ja jpn japanese, ka kat georgian, kk kaz kazakh, km khm khmer, kn kan kannada, ko kor korean,
la lat latin, lo lao, lt lit lithuanian, lv lav latvian, mk mkd macedonian, ml mal malayalam,
mn mon mongolian, mr mar marathi, ms msa zsm malay, mt mlt maltese, my mya burmese, nb nob,
ne nep nepali, nl nld dut dutch nederlands, no nor norwegian norsk, pa pan punjabi,
pl pol polish polski, ps pus pashto, pt por portuguese português, ro ron romanian,
ru rus russian русский, rw kin kinyarwanda, si sin sinhala, sk slk slovak, sl slv slovenian,
so som somali, sq sqi albanian, sr srp serbian, sv swe swedish svenska, sw swa swh swahili,
ta tam tamil, te tel telugu, th tha thai, tl tgl tagalog, tr tur turkish, uk ukr ukrainian,
ur urd urdu, uz uzb uzbek, vi vie vietnamese, xh xho xhosa, yo yor yoruba,
zh zho chi cmn chinese 中文, zu zul zulu
"""
_OTHER_CODES = """
ak as ay ba bm bo br ce co cv dv dz ee ff fj fo fy gd gn ht jv ki ks ku ky lb lg ln mg mi nn ny oc
om or qu rn sa sd se sm sn ss st su tg ti tk tn ts tt tw ug wo yi
"""

CODES = {word: entry.split()[0] for entry in _NAMED.split(",") for word in entry.split()}
CODES |= {code: code for code in _OTHER_CODES.split()}


def short_code(language: str) -> str:
    """Return the two-letter code of a language where it has one, without script or region."""
    first = language.lower().replace("_", "-").partition("-")[0]
    return CODES.get(first, first)

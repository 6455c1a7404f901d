"""Writing PO files for tests."""

FRENCH = "nplurals=2; plural=(n > 1);"
RUSSIAN = (
    "nplurals=3; plural=n%10==1 && n%100!=11 ? 0 : "
    "n%10>=2 && n%10<=4 && (n%100<10 || n%100>=20) ? 1 : 2;"
)
ARABIC = (
    "nplurals=6; plural=n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : "
    "n%100>=3 && n%100<=10 ? 3 : n%100>=11 ? 4 : 5;"
)
JAPANESE = "nplurals=1; plural=0;"


def header(language="fr", rule=FRENCH, charset="UTF-8"):
    return (
        f'msgid ""\nmsgstr ""\n"Language: {language}\\n"\n'
        f'"Content-Type: text/plain; charset={charset}\\n"\n"Plural-Forms: {rule}\\n"\n'
    )


def plural(one="%d cat", many="%d cats", forms=("", ""), flag="c-format"):
    lines = "".join(f'msgstr[{number}] "{form}"\n' for number, form in enumerate(forms))
    return f'\n#, {flag}\nmsgid "{one}"\nmsgid_plural "{many}"\n{lines}'

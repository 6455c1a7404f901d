"""Writing XLIFF files for tests."""


def unit(version, name, source, target=None, attributes=""):
    sides = f"<source>{source}</source>" + ("" if target is None else f"<target>{target}</target>")
    if version == 1:
        return f'\n <trans-unit id="{name}"{attributes}>{sides}</trans-unit>'
    return f'\n <unit id="{name}"{attributes}><segment>{sides}</segment></unit>'


def xliff(version, *units, language=None):
    if version == 1:
        stated = f' target-language="{language}"' if language else ""
        return (
            '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">'
            f'<file source-language="en"{stated}><body>{"".join(units)}\n</body></file></xliff>'
        )
    stated = f' trgLang="{language}"' if language else ""
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"'
        f'{stated}><file id="f">{"".join(units)}\n</file></xliff>'
    )

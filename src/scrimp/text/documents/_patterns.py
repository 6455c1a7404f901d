"""The grammar of text that is not prose.

Each rule describes a shape, such as a sign before a name, and not one library's spelling. Every
repetition has a limit or stops at a space, so that no text takes quadratic time.
"""

from functools import cache

import regex

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
DIGITS = r"\d{1,100}(?:[.,:'\u00a0\u202f]\d{1,100}){0,20}"
_FLAGS = regex.VERBOSE | regex.V1 | regex.DOTALL
_LETTER = rf"[\w--{UNSPACED}]"
_STARTS = rf"(?<!{_LETTER})"
_ENDS = rf"(?!{_LETTER})"
_NAME = r"[A-Za-z_][A-Za-z\d_]{0,80}"

_TAG = r"""
    </?[A-Za-z\d][\w:.-]{0,40}(?:\s[^<>]{0,1000})?/?> | <!--.{0,1000}?--> | \{\\[^{}]{1,200}\}
  | \[/?(?i:[bius]|url|img|color|size|quote|code)(?:=[^\[\]]{1,200})?\]
"""

_PERCENT = r"""
    %[A-Za-z_][\w.]{1,40}%(?![A-Za-z%(])                        # %name%, and not %lu%s
  | %(?:\d{1,3}\$)?\#@\w{1,80}@
  | %(?:\d{1,3}\$)?[-+\#0]{0,5}\d{0,4}<\w{1,80}>[a-z]?(?<!<PRI\w+>[a-z])
  | %L?\d{1,2}(?:![a-z\d.]{1,8}!|(?![\d$]|[.]\d|[A-Za-z]))
  | (?!(?<=\d)%\p{L}{2})                                        # 50%off is prose
    %(?:\d{1,3}\$|\([\w.]{1,80}\))?[-+\#0,'_^:]{0,5}(?:\d{1,4}|\*)?(?:\.(?:\d{1,4}|\*))?
    (?:[A-Za-z]{1,40}|@)
  | %%
"""
_DELIMITED = r"""
    \{%[^{}]{0,200}%\} | [$%\#]?\{\{[^{}]{0,200}\}\}\}?
  | [$%\#]?\{(?:[^{}]|\{\w{0,40}\}){0,200}\}
  | <([%?\#]).{0,200}?[%?\#]> | \[\[[^\[\]]{1,200}\]\] | \[%[^\[\]]{1,200}%\] | \*\|\w{1,80}\|\*
  | \(\([\w. ]{1,80}\)\) | <<\w{1,80}>> | \$(?:[A-Za-z_]\w{0,40})?\([^()]{1,200}\)
"""
_SIGNED_NAME = rf"""
    \${_NAME}(?:(?:\.|->)[a-z_]\w{{0,80}}){{0,8}}\$? | \$\d(?![\d\p{{L}}]|[.,]\d)
  | (?<![{_LETTER}:)\]}}>]):[a-z_][A-Za-z\d_]{{0,80}}{_ENDS}
  | (?<![{_LETTER}@&])[@\#]{_NAME}(?:[-.]{_NAME}){{0,8}}@?{_ENDS}
"""
_ESCAPE = r"&(?:\w{2,32}|\#\w{1,8}); | \\[nrt] | \x1b\[[\d;]{0,20}[A-Za-z] | [\x00-\x08\x0e-\x1b]"
_PLACEHOLDER = f"{_PERCENT} | {_DELIMITED} | {_SIGNED_NAME} | {_ESCAPE}"

_HOST = rf"[{_LETTER}\-]{{1,63}}"
_ADDRESS = rf"""
    {_STARTS}(?:[A-Za-z]{{2,12}}://|(?i:www)\.)
        (?:[^\s<>"()\p{{Han}}\u3000-\u303f]|\([^\s()]{{0,200}}\))+
        (?<![.,;:!?'\]}}»”])
  | {_STARTS}{_LETTER}[{_LETTER}.+\-]{{0,63}}@{_HOST}(?:\.{_HOST}){{1,8}}
"""
_EMOJI = r"""
    (?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[\d\#*]\ufe0f?\u20e3)\X){1,64}
"""
# A dash that begins a sentence is more often a speaker's.
_OPTION = rf"""
    (?<![^\s\[(|"'“\u2018«])
    (?: --[A-Za-z][A-Za-z\d-]{{0,80}}(?:=[A-Za-z\d_]{{1,80}}|\[=\w{{1,80}}\])?
      | -[a-z] | -[A-Z](?=[,\])|]|\ \ |$)
      | (?<=[\w,:]\ |[\[(|"'“\u2018«])-(?:[a-z]{{2,12}}|[A-Z])
    ){_ENDS}(?!['\u2019]\w)
"""
_FOLDER = r"[\p{Latin}\d_.*+~\-]{0,80}[\p{Latin}\d_*]"
_PATH = rf"""
    (?<![{_LETTER}/\\.<]) (?:~|\.{{1,2}}|[A-Za-z]:|\\)? (?![/\\]\d) (?:[/\\]{_FOLDER}){{1,32}}[/\\]?
  | (?:(?<![{_LETTER}.)\]"'])|(?<=%[a-z]))\*?\.[a-z][a-z\d_]{{0,20}}(?:\.[a-z\d]{{1,8}})?{_ENDS}
"""
_FIELD = r"(?:y{1,4}|Y{2,4}|M{1,4}|d{1,4}|D{2}|E{1,4}|H{1,2}|h{1,2}|mm|ss|S{3}|Z{1,3}|a)"
# Spaces alone, between short fields, are as in "5 mm a day".
_DATE = rf"""
    {_STARTS}(?=[yYMdDEHhms,\ ]{{0,12}}(?:[-/:][yYMdDhms]|\.(?:MM|mm)|yyy|YYY|MMM|EEE))
    (?:{_FIELD}(?:(?:[-/:.,]\ ?|\ |'?T'?){_FIELD}{_ENDS}){{1,12}}|yyyy|YYYY|MMMM?|EEEE){_ENDS}
"""
# What no word has, wherever it stands in a run of letters and joining signs.
_NOT_A_WORD = r"""
    [A-Za-z]\d | [A-Z][-/]\d | \d-?[A-Z](?![a-z]) | [A-Za-z\d]_\w | [a-z][A-Z]
  | \w[A-Za-z]\.[a-z][a-z\d] | [A-Za-z]\.[a-z]{3} | [a-z]{3}\.[a-z](?![\w.]) | [A-Z]{2}\.[A-Z]{2}
  | \w(?:=|::|->|\\|\|)\w | [A-Za-z]\+[A-Za-z+] | \w\(\)
  | [a-z]/[a-z.-]{1,40}/[a-z] | [a-z]/(?![\w%{$<])
"""
_PART = r"[\p{Latin}\d_]{1,80}"
_CODE = rf"""
    {_STARTS}(?=(?:[\p{{Latin}}\d_]|[-./]\b){{0,60}}?(?:{_NOT_A_WORD}))
    {_PART}(?:(?:[-./\\=+|]|::|->){_PART}){{0,16}}(?:\(\)|\+\+|/(?![\w%{{$<])|{_ENDS})
"""
_LITERAL = rf"{_ADDRESS} | `[^`\n]{{1,200}}` | {_EMOJI} | {_OPTION} | {_PATH} | {_DATE} | {_CODE}"

# A dash after a word, a number or a closing bracket joins two things, and is no sign.
SIGN = r"(?<![^\s(\[=:~≈\p{Han}])[-+\u2212\u2013]"
_NUMBER = rf"""
    (?:(?:{SIGN})?\p{{Sc}}?|\p{{Sc}}[-\u2212]|\#){DIGITS}(?:[-/\u2013]{DIGITS}){{0,8}}
    (?:[%\p{{Sc}}]|[\p{{Ll}}--{UNSPACED}]{{1,4}}{_ENDS})?
"""


@cache
def protected_pattern() -> regex.Pattern[str]:
    """Compiling it takes as long as translating a line, and plain prose never needs it."""
    return regex.compile(
        rf"""
        (?P<tag>{_TAG}) | (?P<placeholder>{_PLACEHOLDER})
      | (?P<literal>{_LITERAL}) | (?P<number>{_NUMBER})
        """,
        _FLAGS,
    )


# Nearly all prose is only words with punctuation after them, and is spared the search.
UNLIKE_PROSE = regex.compile(
    r"[^\p{L}\p{M}\s.,;!?'\u2019-]|\p{Extended_Pictographic}|[a-z][A-Z]|\.\w|\B-|[dMy]-[dMy]|yyy|YYY|MMM|EEE"
)
# Such as "and/or", or a folder's name.
SLASHED = regex.compile(rf"(?<![{_LETTER}/])\p{{Latin}}{{2,40}}/\p{{Latin}}{{2,40}}{_ENDS}", _FLAGS)
# A word, or one character of a script with no spaces, or one punctuation mark.
WORDS = regex.compile(rf"{_LETTER}+(?:-{_LETTER}+)*(?:['\u2019](?={_LETTER}))?|(?=\S)\X", regex.V1)

"""What may be stored and shown of a command line: the names of its programs and scripts. Any value may be a secret."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterator

_SUBSTITUTION = re.compile(r"\$\([^()]*\)|\$\{[^{}]*\}|`[^`]*`")
_NAME = re.compile(r"\w[\w.+-]*")
_LAUNCHER = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|torch\.distributed\.\w+|accelerate\.commands\.\w+")
_SCRIPTS = (".py", ".sh")
_SECRET = re.compile(
    r"""(?:token|key|secret|passw(?:or)?d)[= ]+["']?([^\s"';&|]{6,})|://[^\s:/]+:([^\s@]+)@""", re.IGNORECASE
)


def names_in(command: str) -> str:
    """`python t.py` for `TOKEN=a python t.py --token b`."""
    text, found = command.partition("<<")[0], 1
    while found:
        text, found = _SUBSTITUTION.subn("$", text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split, lexer.commenters = True, ""
    # A quoted ";" or a redirection's "&" looks like a separator, and a value would then pass for a program.
    separators = set() if re.search(r"""['"\\][;&|]+(['"\s]|$)""", text) else {";", "&&", "||", "|"}
    try:
        commands = [[*words] for between, words in itertools.groupby(lexer, separators.__contains__) if not between]
    except ValueError:
        return ""
    return "; ".join(filter(None, (" ".join(_names(words)) for words in commands)))


def without_secrets(output: str, command: str) -> str:
    """A launcher repeats the command line when it fails, and a parser repeats the options that it does not know."""
    for found in _SECRET.finditer(command):
        output = output.replace(found[1] or found[2], "***")
    return output


def _names(words: list[str]) -> Iterator[str]:
    """Of one simple command. Whatever follows its script is the script's own."""
    words = [*itertools.dropwhile(lambda word: "=" in word, words)]
    launched = False
    for index, word in enumerate(words):
        name = os.path.basename(word)
        if word == "-c":
            return
        if "=" in word or not _NAME.fullmatch(name):
            continue
        is_module = launched and words[index - 1] == "-m"
        if index == 0 or is_module or name.endswith(_SCRIPTS) or _LAUNCHER.fullmatch(name):
            yield f"-m {name}" if is_module else name
            launched = bool(_LAUNCHER.fullmatch(name))
            if name.endswith(_SCRIPTS) or (is_module and not launched):
                return

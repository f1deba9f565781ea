"""Learns the program's options, and their values in this run, from whatever parses them."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from whyoom._import_hook import when_imported
from whyoom._patching import replace

_LONGEST_HELP = 200
_ASSIGNMENT = re.compile(r"([+-]{0,2}[A-Za-z_][\w.-]*)=(.*)")
_options: dict[str, dict[str, Any]] = {}
"""By their longest spelling."""


def _add(spellings: list[str], form: str, value: Any, help: Any = "") -> None:
    if spellings and (value is None or type(value) in (bool, int, str)):
        spellings = sorted(spellings, key=len, reverse=True)
        text = " ".join(str(help or "").split())[:_LONGEST_HELP]
        shown = value if type(value) is not int or 0 <= value < 1 << 63 else None
        _options[spellings[0]] = {
            "spellings": spellings,
            "form": form,
            "value": shown,
            "help": text,
        }


def _after(read: Callable[[Any, Any], None]) -> Callable[..., Any]:
    """A wrapper that calls `read(self, result)`. What it cannot read is simply not learnt."""

    def wrapper(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        with contextlib.suppress(Exception):
            read(arguments[0], result)
        return result

    return wrapper


def _read_argparse(parser: argparse.ArgumentParser, result: Any) -> None:
    for action in parser._actions:
        spellings, value = list(action.option_strings), getattr(result[0], action.dest, None)
        if isinstance(action, argparse.BooleanOptionalAction):
            _add(spellings[:1], "Switch", value, action.help)
        elif action.const is True and action.nargs in (0, "?"):
            _add(spellings, "Switch", value, action.help)
        elif action.nargs is None:
            _add(spellings, "Separate", value, action.help)


def _read_click(command: Any, context: Any) -> None:
    for option in command.params:
        if option.param_type_name == "option":
            form = "Switch" if option.is_flag else "Separate"
            _add(option.opts, form, context.params.get(option.name), option.help)


def _read_absl(flags: Any, _: Any) -> None:
    for name in flags:
        flag = flags[name]
        if name == flag.name:
            _add([f"--{name}"], "Switch" if flag.boolean else "Joined", flag.value, flag.help)


def _settings(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read_omegaconf(_: Any, config: Any) -> None:
    for name, value in _settings(sys.modules["omegaconf"].OmegaConf.to_container(config)):
        if not name.startswith("hydra."):
            _add([name], "Joined", value)


def _install_omegaconf(module: Any) -> None:
    """A merged configuration has options only if the program has read the command line into one."""

    def from_cli(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        replace(module.OmegaConf, "merge", _after(_read_omegaconf))
        return original(*arguments, **keywords)

    replace(module.OmegaConf, "from_cli", from_cli)
    replace(module.OmegaConf, "from_dotlist", from_cli)


def install() -> None:
    replace(argparse.ArgumentParser, "parse_known_args", _after(_read_argparse))
    when_imported("click.core")(lambda it: replace(it.Command, "make_context", _after(_read_click)))
    when_imported("absl.flags")(lambda it: replace(it.FlagValues, "__call__", _after(_read_absl)))
    when_imported("omegaconf")(_install_omegaconf)
    when_imported("hydra._internal.hydra")(
        lambda it: replace(it.Hydra, "compose_config", _after(_read_omegaconf))
    )


def _parse(text: str) -> Any:
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text.lower(), text)


def found(arguments: list[str]) -> list[dict[str, Any]]:
    """Call this as the program ends. `arguments` are those that it was started with.

    A script with no parser may still let `--name=value` replace its variable of that name.
    """
    has_parser = bool(_options)
    known = {spelling for one in _options.values() for spelling in one["spellings"]}
    for match in filter(None, map(_ASSIGNMENT.fullmatch, arguments)):
        if match[1] not in known:
            _add([match[1]], "Joined", _parse(match[2]))
    for name, value in list(vars(sys.modules["__main__"]).items()) if not has_parser else ():
        if name.islower() and type(value) in (bool, int) and f"--{name}" not in _options:
            _add([f"--{name}"], "Guessed", value)
    return list(_options.values())

"""Rewrite the reference in commands.md from the commands' own help."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import click

from qtool.cli import main
from qtool.cli.options import section_of

PAGE = Path(__file__).with_name("commands.md")
MARKER = "<!-- The rest is written by `python docs/update_commands.py`. -->\n"


def current_page() -> str:
    root = click.Context(main, info_name="qtool", **main.context_settings)
    contexts = [
        click.Context(main.get_command(root, name), root, name) for name in main.list_commands(root)
    ]
    rows = {ctx.info_name: option_rows(ctx) for ctx in contexts}
    everywhere = [
        row
        for row in rows[contexts[0].info_name]["Options"]
        if all(row in sections["Options"] for sections in rows.values())
    ]
    shared = {"Every command": everywhere}
    parts = []
    for ctx in contexts:
        sections = rows[ctx.info_name]
        own = [row for row in sections.pop("Options") if row not in everywhere]
        shared |= sections
        parts += command_parts(ctx, own, list(sections))
    parts.append("## Shared options")
    for title, section in shared.items():
        parts += [f"### {title}", table(section)]
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return introduction + MARKER + "\n" + "\n\n".join(parts) + "\n"


def command_parts(ctx: click.Context, rows: list[str], sections: list[str]) -> list[str]:
    usage = " ".join([ctx.command_path, *ctx.command.collect_usage_pieces(ctx)])
    examples = [line.strip() for line in ctx.command.epilog.splitlines()[2:]]
    links = ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in sections)
    parts = [
        f"## {ctx.command_path}",
        f"`{usage}`",
        inspect.cleandoc(ctx.command.help).replace("\b\n", ""),
        "\n".join(["```sh", *examples, "```"]),
        rows and table(rows),
        links and f"More options: {links}.",
    ]
    return [part for part in parts if part]


def option_rows(ctx: click.Context) -> dict[str, list[str]]:
    sections = defaultdict(list)
    for option in ctx.command.get_params(ctx):
        if isinstance(option, click.Option) and not option.hidden:
            sections[section_of(option)].append(option_row(option, ctx))
    return sections


def option_row(option: click.Option, ctx: click.Context) -> str:
    usage, _ = option.get_help_record(ctx)
    notes = option.get_help_extra(ctx)
    words = [
        re.sub(r"(?<![\w`-])--[a-z][a-z0-9-]*", r"`\g<0>`", option.help or "").replace("*", r"\*"),
        "Required." if option.required else "",
        f"Default: {notes['default']}." if "default" in notes else "",
        f"Also read from `{option.envvar}`." if option.envvar else "",
    ]
    cells = (f"`{usage}`", " ".join(filter(None, words)))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(rows: list[str]) -> str:
    return "\n".join(["| Option | Meaning |", "|---|---|", *rows])


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8", newline="\n")

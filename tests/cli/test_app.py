import logging
import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from rich.table import Table

from qtool import progress
from qtool.cli import console, main
from qtool.errors import QtoolError
from tests.cli.probe import run_function

COMMANDS = main.list_commands(click.Context(main))


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (QtoolError("No [red]such[/] file"), 2, "Error: No [red]such[/] file\n"),
        (OSError(28, "No space left on device"), 2, "Error: No space left on device.\n"),
        (BrokenPipeError(32, "Broken pipe"), 2, "Broken pipe"),
        (MemoryError(), 2, "Out of memory"),
        (click.ClickException("odd"), 2, "odd"),
        (click.UsageError("odd"), 2, "qtool probe --help"),
        (KeyError("k"), 3, "QTOOL_DEBUG=1"),
        (EOFError(), 3, "bug in qtool"),
        (KeyboardInterrupt(), 130, "Interrupted."),
        (click.exceptions.Exit(1), 1, ""),
    ],
)
def test_exit_statuses(error, status, message, monkeypatch):
    def fail():
        raise error

    monkeypatch.delenv("QTOOL_DEBUG", raising=False)
    result = run_function(fail)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_debug_shows_the_traceback(monkeypatch):
    monkeypatch.setenv("QTOOL_DEBUG", "1")
    assert "Traceback" in run_function(lambda: 1 / 0).stderr


def work():
    with progress.task("Working", 100) as advance:
        for _ in range(100):
            advance(1)
            logging.getLogger("qtool.data").warning("Odd data")
    console.out.print("result")


def test_logs_get_few_plain_lines_and_quiet_keeps_warnings():
    plain, quiet = run_function(work), run_function(work, "--quiet")
    assert (plain.stdout, plain.stderr) == ("result\n", "Working...\nWarning: Odd data\n")
    assert (quiet.stdout, quiet.stderr) == ("result\n", "Warning: Odd data\n")


def test_users_text_stays_text():
    def show():
        table = Table("name")
        table.add_row("[bold]a[/] :x: \x1b[2J\u202e")
        console.out.print(table)

    assert r"[bold]a[/] :x: \x1b[2J\u202e" in run_function(show).stdout


def python(code, env=None, **streams):
    code = f"from tests.cli.test_app import *\n{code}"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (env or {})
    streams = streams or {"stdout": subprocess.PIPE}
    return subprocess.run([sys.executable, "-c", code], env=env, stderr=subprocess.PIPE, **streams)


SHOW = """
@main.command("show")
def show():
    work()
    console.out.print(Table("caf\\xe9 \\u732b"), style="red")
type(main).list_commands = lambda self, ctx: ["show"]
main(["show"])
"""


def test_a_terminal_gets_bars_and_honours_no_color_and_its_encoding():
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"}
    coloured = python(SHOW, terminal)
    plain = python(SHOW, terminal | {"NO_COLOR": "1", "PYTHONIOENCODING": "ascii"})
    assert coloured.returncode == plain.returncode == 0
    assert b"0%" in coloured.stderr
    if os.name != "nt":  # there, rich colours a console that lacks escape codes through its API
        assert b"31m" in coloured.stdout
    assert b"31m" not in plain.stdout
    assert rb"caf\xe9 \u732b" in plain.stdout


def test_a_closed_pipe_is_not_a_failed_gate():
    reader, writer = os.pipe()
    os.close(reader)
    assert python(SHOW, stdout=writer).returncode in (0, 2)
    os.close(writer)


def test_help_imports_nothing_heavy():
    done = python(
        "for args in ([], *([name] for name in COMMANDS)):\n"
        "    assert CliRunner().invoke(main, [*args, '--help']).exit_code == 0\n"
        "print(sorted({'numpy', 'onnx', 'onnxruntime'} & set(sys.modules)))"
    )
    assert done.stdout.strip() == b"[]", done.stderr


@pytest.mark.parametrize("args", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_has_an_example(args):
    example = CliRunner().invoke(main, [*args, "--help"]).stdout.partition("Example")[2]
    assert " ".join(["qtool", *args]) in example


def test_the_shell_completes_options():
    env = {"_QTOOL_COMPLETE": "bash_complete", "COMP_WORDS": "qtool --ver", "COMP_CWORD": "1"}
    assert CliRunner().invoke(main, env=env, prog_name="qtool").stdout.strip() == "plain,--version"

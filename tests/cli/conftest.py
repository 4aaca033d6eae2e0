import json

import pytest

from torch_rope.cli import main


class Shell:
    """Runs `torch-rope` in this process, in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def _run(self, arguments):
        self.capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()

    def output(self, *arguments):
        status, out, err = self._run(arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"), parse_constant=pytest.fail)

    def error(self, *arguments):
        """The message, which must be one clean line."""
        status, out, err = self._run(arguments)
        assert status != 0 and not out
        assert err.endswith("\n") and err[:-1].isprintable()
        return err


@pytest.fixture
def shell(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)

"""Running `dcn` in this process, as a user's shell would see it."""

import contextlib
import io
import json
from dataclasses import dataclass

from dcn_cli.main import run


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def dcn(*arguments, status=0):
    """Run a command and check its exit status. `status=None` accepts any."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            run([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    assert status is None or code == status, f"exit status {code}\n{err.getvalue()}"
    return Outcome(code, out.getvalue(), err.getvalue())

"""The server as a launchd agent, which starts at login and again whenever it exits."""

import os
import plistlib
import shutil
import subprocess
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from kev_convert.files import new_file
from kev_mlx.errors import KevError
from kev_server.config import HOST, PORT, Address, absolute, read_key
from kev_server.listening import listen, url_of

LABEL = "local.kev-mlx"
EXIT_SECONDS = 60  # from SIGTERM to SIGKILL, in which the requests in hand are answered
# launchd passes on none of a shell's variables. Those that hold secrets, such as HF_TOKEN, are not copied.
FOLDER_VARIABLES = ("KEV_MLX_HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")
HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_OFFLINE")
NOT_COPIED = ("KEV_API_KEY", "KEV_MODEL")


class LaunchAgent:
    def __init__(self) -> None:
        library = Path.home() / "Library"
        self.plist = library / "LaunchAgents" / f"{LABEL}.plist"
        self.key_file = library / "Application Support" / "kev-mlx" / "key"
        self.log = library / "Logs" / "kev-mlx.log"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{LABEL}"

    @property
    def key(self) -> str | None:
        """The installed job's key. A plist that was written by hand holds it as a variable."""
        if self.key_file.exists():
            return read_key(self.key_file)
        return self._job().get("EnvironmentVariables", {}).get("KEV_API_KEY") or None

    def key_to_keep(self) -> str | None:
        """The key to carry over to a new job. A server that had a key must never come back without one."""
        text = self.plist.read_bytes() if self.plist.exists() else b""
        if not self.key and (b"--key-file" in text or (b"KEV_API_KEY" in text and not self._job())):
            raise KevError(f"The key of the job in {self.plist} cannot be read. Set KEV_API_KEY, or add --no-key.")
        return self.key

    @property
    def address(self) -> Address:
        """Where the installed job listens, as far as its plist says."""
        arguments = self._job().get("ProgramArguments", [])
        options = dict(pairwise(word for argument in arguments for word in str(argument).split("=", 1)))
        port = options.get("--port", "")
        return Address(options.get("--host", HOST), int(port) if port.isdecimal() else PORT)

    @property
    def url(self) -> str | None:
        """Where this machine reaches the installed server."""
        if not self._job():
            return None
        try:
            host, port, *_ = self.address.resolved[1]
        except KevError:  # its --host is a name that this network does not know
            return None
        return url_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)

    def key_for(self, url: str) -> str | None:
        """The stored key, which goes to no other server."""
        return self.key if url.rstrip("/").replace("//localhost:", "//127.0.0.1:") == self.url else None

    def is_loaded(self) -> bool:
        """Ask launchd, and read only the exit status: Apple says that the output of `print` is not an interface."""
        return _launchctl("print", self._target).returncode == 0

    def install(self, command: Sequence[str], address: Address, key: str | None) -> None:
        """Run `command`, a `kev-mlx serve` without its address and key, in place of any that was installed before."""
        # Otherwise launchd would restart the server for ever, each time to find its port taken.
        if not (self.is_loaded() and self.address.port == address.port):
            listen(address).close()
        self._stop()
        arguments = [*command, f"--host={address.host}", f"--port={address.port}"]
        self.key_file.unlink(missing_ok=True)
        if key:
            self.key_file.parent.mkdir(parents=True, exist_ok=True)
            self.key_file.touch(0o600, exist_ok=False)
            self.key_file.write_text(key, encoding="ascii")
            arguments.append(f"--key-file={self.key_file}")
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch(0o600)
        job = {
            "Label": LABEL,
            "ProgramArguments": arguments,
            "EnvironmentVariables": _variables(),
            "KeepAlive": True,  # this implies RunAtLoad
            "ProcessType": "Interactive",  # otherwise macOS throttles its CPU and disk
            "ExitTimeOut": EXIT_SECONDS,
            "StandardOutPath": str(self.log),
            "StandardErrorPath": str(self.log),
        }
        with new_file(self.plist) as file:
            plistlib.dump(job, file)
        self.plist.chmod(0o600)  # launchd refuses one that others can write
        _require(_launchctl("enable", self._target))  # a job that was once disabled stays so, even across boots
        _require(_launchctl("bootstrap", self._domain, str(self.plist)))

    def uninstall(self) -> bool:
        """Whether there was anything to remove. The log and the models stay."""
        was_there = self._stop() or self.plist.exists()
        self.plist.unlink(missing_ok=True)
        self.key_file.unlink(missing_ok=True)
        return was_there

    def _job(self) -> dict[str, Any]:
        """The plist's contents, or nothing if it is missing or damaged. Installing again replaces a damaged one."""
        try:
            return dict(plistlib.loads(self.plist.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError, ExpatError):
            return {}

    def _stop(self) -> bool:
        """Stop the job, and wait until it has gone: `bootout` can return sooner, and then `bootstrap` would fail."""
        if not self.is_loaded():
            return False
        bootout, deadline = _launchctl("bootout", self._target), time.monotonic() + EXIT_SECONDS + 5
        while self.is_loaded():
            if time.monotonic() > deadline:
                _require(bootout)
                raise KevError(f"launchd did not stop {LABEL}. See `launchctl print {self._target}`.")
            time.sleep(0.2)
        return True


def _variables() -> dict[str, str]:
    names = [name for name in os.environ if name.startswith("KEV_") and name not in NOT_COPIED]
    values = {name: value for name in (*names, *FOLDER_VARIABLES, *HUB_VARIABLES) if (value := os.environ.get(name))}
    return values | {name: absolute(values[name]) for name in FOLDER_VARIABLES if name in values}  # a job starts in /


def require_launchd() -> None:
    if not shutil.which("launchctl"):
        raise KevError("A login service needs macOS's launchd. Here, run `kev-mlx serve --keep-alive 900` instead.")


def _launchctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    require_launchd()
    return subprocess.run(["launchctl", *arguments], capture_output=True, text=True, errors="replace")


def _require(done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode:
        raise KevError(
            f"`{' '.join(done.args)}` failed: {done.stderr.strip() or done.returncode}. "
            "You must be logged in to the Mac's desktop, and not only through ssh."
        )

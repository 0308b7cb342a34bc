"""Virtual environments outside the checkout, as users make them."""

import json
import sys

from tests.support.sidecar import run


def passes(*command, env=None, **options):
    result = run(command, env, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def uv(*arguments, **options):
    return passes(sys.executable, "-m", "uv", *arguments, **options)


class Environment:
    def __init__(self, folder, python=sys.executable):
        uv("venv", "--python", python, folder)
        self.folder = folder
        self.python, self.runtrace = folder / "bin/python", folder / "bin/runtrace"

    def install(self, *packages, installer="uv"):
        if installer == "pip":
            uv("tool", "run", "pip", "--python", self.python, "install", *packages)
        else:
            # Copies, since links would share their permissions with uv's cache.
            uv("pip", "install", "--link-mode=copy", "--python", self.python, *packages)
        return self

    def versions(self):
        listed = json.loads(uv("pip", "list", "--format=json", "--python", self.python))
        return {each["name"]: each["version"] for each in listed}

    def package(self, name):
        return next(self.folder.glob("lib/*/site-packages")) / name

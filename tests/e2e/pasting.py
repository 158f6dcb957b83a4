"""Runs the calls that the product offers, as a user who pastes them would."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from tests.clients.tools import GRPCURL
from tests.e2e.rest_client import CLEAN_ENV

HEADINGS = {
    "Call it with curl": "curl",
    "Or from Python": "python",
    "Call it with grpcurl": "grpcurl",
    "Or with grpcurl": "grpcurl",
}


def printed_snippets(text: str) -> dict[str, str]:
    """The snippets in a command's output."""
    parts = re.split(f"^({'|'.join(HEADINGS)}):$", text, flags=re.MULTILINE)
    return {HEADINGS[heading]: body for heading, body in zip(parts[1::2], parts[2::2], strict=True)}


def paste(language: str, snippet: str, env: Mapping[str, str] | None = None) -> Any:
    """What a snippet prints, which must be no error. The shell's replies are parsed."""
    path = f"{GRPCURL.parent}{os.pathsep}{CLEAN_ENV['PATH']}"
    done = subprocess.run(
        [sys.executable if language == "python" else "sh"],
        input=snippet,
        env={**CLEAN_ENV, "PATH": path, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, snippet + done.stderr
    if language == "python":
        assert "array(" in done.stdout, snippet + done.stdout
        return done.stdout
    reply = json.loads(done.stdout)
    assert "error" not in reply, f"{snippet}\n{reply}"
    return reply


def paste_all(snippets: Mapping[str, str], env: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The replies, by language. grpcurl is left out where it is not installed."""
    replies = {
        language: paste(language, snippet, env)
        for language, snippet in snippets.items()
        if language != "grpcurl" or GRPCURL.exists()
    }
    assert replies
    return replies

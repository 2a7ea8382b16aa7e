"""The command that installs one of the bundled distributions from wherever headwise itself came."""

import json
import shlex
from pathlib import Path
from urllib.parse import urlparse


def install_command(*folders: str) -> str:
    """The command always names the root too: pip would otherwise look for `headwise` on an index, where it is not."""
    from importlib.metadata import distributions
    from urllib.request import url2pathname  # which is slow to import

    records = (dist.read_text("direct_url.json") for dist in distributions(name="headwise"))
    origin = json.loads(next(records, None) or "{}")
    if "vcs_info" in origin:
        root = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
        return shlex.join(["pip", "install", root, *(f"{root}#subdirectory={each}" for each in folders)])
    if "dir_info" in origin:
        folder = Path(url2pathname(urlparse(origin["url"]).path))
        if all((folder / each).is_dir() for each in folders):
            return shlex.join(["pip", "install", str(folder), *(str(folder / each) for each in folders)])
    return f"pip install . {' '.join(f'./{each}' for each in folders)} (in a checkout of headwise)"

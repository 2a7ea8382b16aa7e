"""The command that installs a bundled backend from wherever headwise itself came."""

import json
import shlex
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname


def install_command(backend: str) -> str:
    """The command always names the root too: pip would otherwise look for `headwise` on an index, where it is not."""
    records = (dist.read_text("direct_url.json") for dist in distributions(name="headwise"))
    origin = json.loads(next(records, None) or "{}")
    if "vcs_info" in origin:
        root = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
        return shlex.join(["pip", "install", root, f"{root}#subdirectory=backends/{backend}"])
    if "dir_info" in origin:
        folder = Path(url2pathname(urlparse(origin["url"]).path))
        if (folder / "backends" / backend).is_dir():
            return shlex.join(["pip", "install", str(folder), str(folder / "backends" / backend)])
    return f"pip install . ./backends/{backend} (in a checkout of headwise)"

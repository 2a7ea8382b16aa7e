"""What a plugin shares with headwise: other plugins, atomic files, progress, and a command's options and output."""

from headwise._cli.output import device_option, json_option, print_json, print_table, printable
from headwise._devices import Device
from headwise._files import PathLike, open_safetensors, replacing
from headwise._install import install_command
from headwise._progress import progress
from headwise._registry import collect

__all__ = [
    "Device",
    "PathLike",
    "collect",
    "device_option",
    "install_command",
    "json_option",
    "open_safetensors",
    "print_json",
    "print_table",
    "printable",
    "progress",
    "replacing",
]

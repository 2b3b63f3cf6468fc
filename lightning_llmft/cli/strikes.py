"""``llmft strikes FOLDER``: the devices that had faults, and the hosts to keep a job away from."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from lightning_llmft.arguments import user_path
from lightning_llmft.cli.output import plain_warnings
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.recovery.strikes import STRIKE_LOG_NAME, read_strikes
from lightning_llmft.text import aligned, counted, printable


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="llmft strikes", description="Lists the devices that had faults.")
    parser.add_argument("path", type=Path, help=f"a strike log, or a folder with {STRIKE_LOG_NAME} files below it")
    parser.add_argument("--exclude", action="store_true", help="print only the hosts to exclude, with commas")
    arguments = parser.parse_args(argv)
    path = user_path(arguments.path)
    if not path.exists():
        raise ConfigurationError(f"There is no file or folder {path}.")
    logs = sorted(path.rglob(STRIKE_LOG_NAME)) if path.is_dir() else [path]
    by_device = defaultdict(list)
    with plain_warnings():
        for record in (record for log in logs for record in read_strikes(log)):
            by_device[record["host"], record["device"]].append(record)
    excluded = {place for place, records in by_device.items() if any(record["exclude"] for record in records)}
    if arguments.exclude:
        hosts = sorted({host for host, _ in excluded})
        # This goes into a command line.
        if odd := [host for host in hosts if not re.fullmatch(r"\w[\w.-]*", host, re.ASCII)]:
            raise ConfigurationError(f"{path} names the host {odd[0]!r}, which is no host name.")
        print(",".join(hosts))
        return 0
    rows = [("host", "device", "faults", "last at step", "exclude")]
    for place, records in sorted(by_device.items(), key=lambda item: (-len(item[1]), item[0])):
        host, device = map(printable, place)
        if drills := sum(record.get("drill") is True for record in records):  # scripts read the table's columns
            print(f"{host} {device}: {drills} of {counted(len(records), 'fault')} came from drills (FaultInjector).")
        rows.append((host, device, str(len(records)), str(records[-1]["step"]), "yes" if place in excluded else "no"))
    if by_device:
        print(aligned(rows))
    elif logs or any(path.rglob("llmft-events*.jsonl")):  # a run without faults writes no strike log
        print(f"No device has a fault on record in {path}.")
    else:
        print(f"Nothing is known about any device: {path} holds no {STRIKE_LOG_NAME}, and no event log of a run.")
    return 0

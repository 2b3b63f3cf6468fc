"""``llmft check [options] -- COMMAND``: a few steps of the user's job, to see what protection covers and costs."""

from lightning_llmft.arguments import Problems
from lightning_llmft.cli.run_options import command_parser, parse_command
from lightning_llmft.run_notes import LEAST_STEPS
from lightning_llmft.text import say
from lightning_llmft.unedited.check import try_out
from lightning_llmft.unedited.findings import Findings

# They say where a real run leaves things, or what it does about a fault.
_UNUSED = ("faults", "event_log", "evidence", "verbose", "stop_on_alarm", "max_strikes", "strike_log")


def run(argv: list[str]) -> int:
    parser = command_parser(
        "check",
        "Runs a few steps of COMMAND twice, bare and protected, and leaves its outputs alone. Prints what each check "
        "covers and what none does, what protection costs, and how a drill went. Exits with 0 if protection works, "
        "with 1 if it does not, and with 2 if the job could not be tried.",
        hidden=_UNUSED,
    )
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="more of them give steadier times (20)")
    command, options, own = parse_command(parser, argv)
    with Problems("llmft check") as problems:
        problems.integer("--steps", own["steps"], LEAST_STEPS)
    if unused := [name for name in _UNUSED if name in options]:
        say(f"the check does not use {', '.join(f'`{name}`' for name in unused)}.")
    trial = try_out(command, {name: options[name] for name in options if name not in unused}, own["steps"])
    if trial is None:
        return 0
    print(findings := Findings(trial))
    return int(bool(findings.failures))

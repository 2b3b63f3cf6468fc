"""``llmft run [options] -- COMMAND``: protects an unedited script or trainer."""

from lightning_llmft.cli.run_options import command_parser, parse_command
from lightning_llmft.unedited.command import run_protected


def run(argv: list[str]) -> int:
    parser = command_parser(
        "run",
        "Protects each Lightning or transformers Trainer that COMMAND runs, in all the processes that it starts. "
        "Signals and the exit code are passed on.",
    )
    command, options, _ = parse_command(parser, argv)
    return run_protected(command, options)

"""The table at the end of a run."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from lightning_llmft.records import Incident
from lightning_llmft.text import listed


def summary_table(figures: Mapping[str, str], incidents: Sequence[Incident]) -> Table:
    """Names and paths stay text: nothing here is read as markup."""
    table = Table(title="llmft summary", title_justify="left", show_header=False)
    table.add_column()
    table.add_column(overflow="fold")
    for (verdict, action), count in Counter((item.verdict, item.action) for item in incidents).items():
        steps = [str(item.step) for item in incidents if (item.verdict, item.action) == (verdict, action)]
        style = {"stop": "bold red", "skip": "yellow", "continue": ""}.get(action, "green")
        at = f"step{'s' if count > 1 else ''} {listed(steps, 8)}"
        table.add_row(Text(f"{verdict} → {action}"), Text(f"{count:,} ({at})"), style=style)
    table.add_section()
    for name, figure in figures.items():
        table.add_row(Text(name), Text(figure))
    return table

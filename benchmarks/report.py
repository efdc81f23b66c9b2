"""Results as Markdown tables and as a chart."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[tuple[str, ...]] = field(default_factory=list)
    bars: dict[str, float] = field(default_factory=dict)  # For the chart, if this table has it.
    # Or for another: how many times fewer bytes a setting sends, and its score with each seed.
    points: dict[str, tuple[float, list[float]]] = field(default_factory=dict)
    # By panel: the undisturbed losses, the disturbed ones, and the places of the kills among them.
    curves: dict[str, tuple[list[float], list[float], list[float]]] = field(default_factory=dict)

    def add(self, *cells: str) -> None:
        self.rows.append(cells)

    def __str__(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(bars: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    names = sorted(bars, key=bars.__getitem__, reverse=True)
    colours = ["#1f6fb4" if name.startswith("kps") else "#9a9a9a" for name in names]
    axes.bar_label(axes.barh(names, [bars[name] for name in names], color=colours), fmt=" %.2f")
    axes.set_title("ResNet-50's gradients, 4 worker hosts, 400 Mbit/s", loc="left")
    axes.set_xlabel("time, where 1 is sending them once (shorter is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def scatter(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (fewer, scores) in table.points.items():
        mean = sum(scores) / len(scores)
        axes.plot([fewer] * len(scores), scores, ".", color="#9a9a9a")
        axes.plot(fewer, mean, "o", color="#1f6fb4")
        axes.annotate(name, (fewer, mean), (7, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", xlim=(0.7, 2000), xlabel="times fewer bytes")
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_title(f"{table.title} (three seeds, and their mean)", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def plot(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(table.curves))
    for axes, (title, (calm, disturbed, kills)) in zip(panels, table.curves.items(), strict=True):
        axes.plot(calm, color="#9db7d5", linewidth=5, label="undisturbed")
        axes.plot(disturbed, color="#b3261e", linewidth=1.2, label="a kill every 15 s")
        for place in kills:
            axes.axvline(place, color="grey", linestyle=":")
        axes.set(title=title, xlabel="tens of steps", ylabel="training loss", yscale="log")
        axes.legend()
    figure.savefig(path, dpi=100)

"""The README's chart."""

from _timing import ms
from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"truestep": "#0b6e99", "torch": "#d9822b", "torchtitan": "#a3a9b0"}
_STYLE = {"font.size": 10, "svg.hashsalt": "truestep"}


def draw(results, caption, path):
    """`results` maps each row's label to the rivals' times with nothing to clip, and those when clipping."""
    with rc_context(_STYLE):
        figure = Figure(figsize=(9.5, 1.5 + 0.62 * len(results)), layout="constrained", facecolor="white")
        panels = figure.subplots(1, 2, sharey=True)
        for index, (panel, title) in enumerate(zip(panels, ("Nothing to clip", "Clipping"), strict=True)):
            _bars(panel, [pair[index] for pair in results.values()])
            panel.set_title(title, loc="left")
        panels[0].set_yticks(range(len(results)), list(results))
        panels[0].invert_yaxis()
        figure.suptitle("Time of clip_grad_norm_, as a share of torch's (shorter is better)", fontweight="bold")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.supxlabel(caption, fontsize=8, color="#555555")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})


def _bars(panel, rows):
    names = [name for name in COLOURS if name in rows[0]]
    height = 0.8 / len(names)
    for place, name in enumerate(names):
        positions = [row + (place - (len(names) - 1) / 2) * height for row in range(len(rows))]
        shares = [times[name] / times["torch"] for times in rows]
        bars = panel.barh(positions, shares, height * 0.9, color=COLOURS[name], label=name)
        labels = [f"{ms(times[name])} ms" for times in rows]
        if name == "truestep":
            labels = [f"{label}, {1 / share:.1f}×" for label, share in zip(labels, shares, strict=True)]
        panel.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if name == "truestep" else "normal")
    panel.set_xlim(0, 1.25 * max(times[name] / times["torch"] for times in rows for name in names))
    panel.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right"]].set_visible(False)

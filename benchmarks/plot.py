"""Draw docs/all_reduce.svg from the table in docs/performance.md. Needs matplotlib."""

import pathlib

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).resolve().parent.parent / "docs"


def main():
    text = (DOCS / "performance.md").read_text()
    lines = text[text.index("| KiB |") :].partition("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    sizes, *times = zip(
        *([float(cell.replace(",", "")) for cell in row] for row in rows), strict=True
    )
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "instep"})
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for name, series in zip(head[1:], times, strict=True):
        style = {"instep": {"linewidth": 3}, "`copy_`": {"linestyle": ":", "color": "grey"}}
        axes.loglog(sizes, series, marker=".", label=name.strip("`"), **style.get(name, {}))
    axes.set_xticks(sizes, [row[0] for row in rows])
    axes.tick_params(which="minor", bottom=False)
    axes.set(xlabel="KiB", ylabel="µs", title="float32 all_reduce on two ranks")
    axes.legend()
    figure.savefig(DOCS / "all_reduce.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()

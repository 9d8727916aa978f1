"""Prints the table, and fails if the README has another."""

import difflib
import importlib
import os
import pathlib
import re
import sys
import tempfile

README = pathlib.Path(__file__).parents[2] / "README.md"
COLUMNS = {
    "This library": "with_ours",
    "NVIDIA's plugin": "with_plugin",
    "Grain": "with_grain",
    "tf.data": "with_tf_data",
}
ROWS = {
    "A global array on a 4x2 mesh": "global_array",
    "Uneven last batch": "last_batch",
    "Resume on half as many hosts": "fewer_hosts",
    "Resume with a dataset of another size": "other_size",
    "A corrupt JPEG": "bad_sample",
    "The int64 `2**40 + 5`, with 64-bit mode off": "wide_integer",
    "Shuffling TFRecord shards": "shards",
    "Mixing two sources 3:1": "mixing",
    "Packing documents into rows": "packing",
    "A Python generator as the source": "generator",
}


def observed_table(folder: pathlib.Path) -> list[str]:
    from benchmarks.comparison import inputs

    files = inputs.write_files(folder)
    loaders = [importlib.import_module(f"{__package__}.{name}") for name in COLUMNS.values()]
    lines = [f"| | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|"]
    for title, function in ROWS.items():
        cells = [getattr(loader, function)(files) for loader in loaders]
        lines.append(f"| {' | '.join([title, *cells])} |")
    return lines


def readme_table() -> list[str]:
    found = re.search(r"^\| \| This library \|.*?(?=\n\n)", README.read_text(), re.M | re.S)
    return found[0].splitlines() if found else []


def main() -> None:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", JAX_ENABLE_X64="0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        table = observed_table(pathlib.Path(folder))
    print(*table, "", sep="\n")
    for name in ("jax", "nvidia.dali", "grain", "tensorflow"):
        print(name, sys.modules[name].__version__)
    if changes := list(difflib.unified_diff(readme_table(), table, "README.md", "observed", n=0)):
        sys.exit("\n".join(["The README's table differs:", *map(str.rstrip, changes)]))


if __name__ == "__main__":
    main()

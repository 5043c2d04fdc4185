"""Run the notebooks, each in a kernel of its own. With --save, store their new outputs."""

import argparse
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

FOLDER = Path(__file__).parent


def is_erased(output: nbformat.NotebookNode) -> bool:
    """As the notice is that kernels are compiling."""
    return "data" in output and not any(output.data.values())


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:  # a kernel warns about unencrypted TCP
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
        client = NotebookClient(
            notebook, config=config, record_timing=False, coalesce_streams=True, timeout=600
        )
        client.execute(cwd=FOLDER)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_erased(output)]
            cell.metadata = {}
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    for path in options.paths:
        started = time.perf_counter()
        notebook = run(path)
        if options.save:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()

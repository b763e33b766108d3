"""Time a uniform soup of base-size models, and its memory, beside loading them all and beside mergekit.

    python benchmarks/soup.py SCRATCH_FOLDER [--mergekit PATH/TO/mergekit-yaml]

The members are bert-base-uncased with noise added, and take 0.44 GB of disk each. Contenders take turns, each as a
whole command in a process of its own, with the members in the page cache. Every result is compared with the plain mean.

mergekit 0.1.5 reads BERT only with `list(...)` around `w_in.aliases` in its plan.py.
"""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import yaml
from experiments import bare_parser, measured, median_and_range, print_table
from workers import worker_pool

OURS, PLAIN = "multicourse", "Loading all with transformers, and averaging"
LOAD_ALL = """
import sys
from transformers import AutoModel, AutoTokenizer

out, *members = sys.argv[1:]
models = [AutoModel.from_pretrained(member) for member in members]
states = [model.state_dict() for model in models]
models[0].load_state_dict({name: sum(state[name] for state in states) / len(states) for name in states[0]})
models[0].save_pretrained(out)
AutoTokenizer.from_pretrained(members[0]).save_pretrained(out)
"""
LOAD_ONE = """
import sys
from transformers import AutoModel

sum(weight.sum() for weight in AutoModel.from_pretrained(sys.argv[1]).state_dict().values())
"""


def write_members(name: str, members: list[Path]) -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    for member in members:
        for weight in model.state_dict().values():
            weight.add_(torch.randn_like(weight), alpha=1e-3)
        model.save_pretrained(member)
        tokenizer.save_pretrained(member)


def largest_difference(first: Path, second: Path) -> float:
    from transformers import AutoModel

    ours, plain = (AutoModel.from_pretrained(folder).state_dict() for folder in (first, second))
    return max(float((ours[name] - plain[name]).abs().max()) for name in ours)


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--members", type=int, default=14)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mergekit", type=Path, help="its mergekit-yaml, which needs an environment of its own")
    options = parser.parse_args()

    # A child's peak memory starts at its parent's, so this process never imports torch.
    pool = worker_pool(tasks_each=1)
    with pool, tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        scratch = Path(folder)
        members = [scratch / f"member-{number}" for number in range(options.members)]
        pool.submit(write_members, options.model, members).result()
        ours: list[str | Path] = [sys.executable, "-m", "multicourse", "soup", "--out"]
        commands: dict[str, list[str | Path]] = {
            OURS: [*ours, scratch / "out/ours", *members],
            f"{OURS}, two members": [*ours, scratch / "out/two", *members[:2]],
            PLAIN: [sys.executable, "-c", LOAD_ALL, scratch / "out/plain", *members],
            "Loading one member, and no more": [sys.executable, "-c", LOAD_ONE, members[0]],
        }
        if options.mergekit:
            models = [{"model": str(member), "parameters": {"weight": 1.0}} for member in members]
            (scratch / "merge.yaml").write_text(yaml.safe_dump({"merge_method": "linear", "models": models}))
            commands["mergekit"] = [options.mergekit, scratch / "merge.yaml", scratch / "out/mergekit"]

        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for _ in range(options.rounds):
            shutil.rmtree(scratch / "out", ignore_errors=True)
            for name, command in commands.items():
                os.sync()  # or one contender's writing would be charged to the next
                _, seconds, peak_bytes = measured(*command)
                turns[name].append((seconds, peak_bytes / 2**20))
                print(name, turns[name][-1], file=sys.stderr)
        for name in ["ours", "mergekit"] if options.mergekit else ["ours"]:
            difference = pool.submit(largest_difference, scratch / "out" / name, scratch / "out/plain").result()
            print(f"The largest difference between {name} and the plain mean is {difference:.1e}.")

    rows = []
    for name, rounds in turns.items():
        ratios = [other[0] / first[0] for other, first in zip(rounds, turns[OURS], strict=True)]
        seconds, memory = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, f"{seconds:.1f}", "" if name == OURS else median_and_range(ratios, ".2f"), f"{memory:,.0f}"])
    print_table(["", "Seconds", "Times ours: median (range)", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()

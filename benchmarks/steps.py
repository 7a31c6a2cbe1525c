"""The time of one training step: refgen, a plain implementation, and the peer."""

from statistics import median

from benchmarks.contenders import LOSSES, ONEDNN_PRODUCT, Plain, Refgen
from benchmarks.peer import Peer
from benchmarks.setting import Setting
from benchmarks.turns import Remote, ratio, take_turns
from refgen.errors import require
from refgen.features.hardware import has_bfloat16
from refgen.results.columns import table

_PRODUCTS = ("aten::mm", "aten::addmm", ONEDNN_PRODUCT)


def compare(setting: Setting) -> None:
    peer = setting.options.peer
    require(
        peer is None or (peer / "cider/pyciderevalcap/ciderD").is_dir(),
        f"{peer} is not self-critical.pytorch with its cider submodule. Run git submodule update --init cider there.",
    )
    setting.seed_run()
    precisions = {"float32": False} | ({"bfloat16": True} if has_bfloat16(setting.device) else {})
    if len(precisions) == 1:
        print("This device has no bfloat16 instructions, so mixed precision is not timed.")
    ours = eager = {f"refgen {name}": Remote(Refgen, setting, mixed) for name, mixed in precisions.items()}
    if setting.device.type == "cuda":
        ours = eager | {
            f"refgen {name}, captured": Remote(Refgen, setting, mixed, True) for name, mixed in precisions.items()
        }
    others = {"plain": Remote(Plain, setting)} | ({"peer": Remote(Peer, setting)} if peer else {})
    everyone = ours | others

    for loss in LOSSES:
        seconds = take_turns(everyone, setting.options.rounds, loss)
        rows = [[loss, "ms a step", *(f"speed-up over {other}" for other in others)]]
        for name, times in seconds.items():
            gains = (ratio(seconds[other], times) if name in ours else "" for other in others)
            rows.append([name, f"{1000 * median(times):.1f}", *gains])
        print(f"\n{table(rows)}")
        for name, remote in eager.items():
            print_profile(name, remote, loss, median(seconds[name]), setting.options.profile)

    facts = {name: remote("facts") for name, remote in everyone.items()}
    rows = [[name, f"{peak:.2f}", f"{length:.2f}"] for name, (peak, length) in facts.items()]
    print(f"\n{table([['', 'peak GB', 'words a sample'], *rows])}")
    for remote in everyone.values():
        remote.close()


def print_profile(name: str, remote: Remote, loss: str, step_seconds: float, in_full: bool) -> None:
    operators, peak = remote("profile", loss), remote("product_peak")
    total = sum(seconds for _, seconds, _ in operators)
    seconds, operations = (sum(row[column] for row in operators if row[0] in _PRODUCTS) for column in (1, 2))
    print(
        f"{name}: {operations / 1e9:.1f} GFLOP of matrix products a step, {seconds / total:.0%} of the profile; "
        f"the whole step runs at {operations / step_seconds / peak:.0%} of the product peak ({peak / 1e9:.0f} GFLOP/s)"
    )
    if in_full:
        print(table([[f"  {key}", f"{spent / total:.1%}"] for key, spent, _ in operators[:10]]))

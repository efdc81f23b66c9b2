"""Runs the benchmark. It needs root, for the network namespaces, and an otherwise idle machine."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import (
    chaos,
    collectives,
    defaults,
    exchanges,
    fabric,
    fast_links,
    footprint,
    frameworks,
    internet,
    long_links,
    one_line,
    race,
    report,
    scattering,
    sharded_state,
    slow_links,
    small,
    tables,
    testbed,
    torch_users,
    training,
)
from benchmarks.crew import ROOT

CASES = {
    case.__name__: case
    for case in (
        exchanges.network,
        exchanges.one_host,
        exchanges.traffic,
        exchanges.capped_flows,
        scattering.scattering,
        small.arrays,
        small.traced,
        small.many_tensors,
        collectives.round_trips,
        collectives.rank_zero,
        long_links.long_links,
        fast_links.cpu_cost,
        fast_links.threads,
        fast_links.encryption,
        fabric.libfabric,
        defaults.defaults,
        frameworks.frameworks_network,
        frameworks.frameworks_one_host,
        frameworks.drift,
        torch_users.process_group,
        torch_users.loop_pace,
        sharded_state.sharded_memory,
        sharded_state.sharded_network,
        sharded_state.gpt2_under_a_cap,
        training.overlap,
        training.overhead,
        training.weighing,
        training.accuracy,
        slow_links.codecs,
        slow_links.compression,
        slow_links.slow_training,
        slow_links.stragglers,
        internet.internet_images,
        internet.internet_text,
        internet.outer_optimizers,
        tables.table_step,
        tables.click_model,
        tables.table_growth,
        tables.table_memory,
        footprint.memory,
        footprint.startup,
        chaos.detection,
        chaos.regrouping,
        chaos.pace,
        chaos.chaos,
        one_line.one_line_cost,
        one_line.unequal_workers,
        one_line.long_resume,
        one_line.same_model,
    )
}
ON_LOOPBACK = {"codecs", "detection", "regrouping", "pace", "chaos", "loop_pace"}
ON_LOOPBACK |= {"one_line_cost", "unequal_workers", "long_resume", "same_model", "sharded_memory"}
ON_LOOPBACK |= {"gpt2_under_a_cap"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--peers", nargs="*", choices=race.PEERS, default=race.PEERS)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if not testbed.available() and set(options.cases or CASES) - ON_LOOPBACK:
        parser.error("the test bed needs root and iproute2")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the namespaces are removed.
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.cases or CASES:
        results = CASES[name](options.peers)
        text = "\n".join(map(str, results))
        print(text, flush=True)
        (options.out / f"{name}.md").write_text(text)
        for table in results:
            if table.bars:
                report.draw(table.bars, options.out / f"{name}.png")
            if table.curves:
                report.plot(table, options.out / f"{name}.png")
            if table.points:
                report.scatter(table, options.out / f"{name}.png")


main()

"""Deltas over capped links: `python -m benchmarks.deltas [--small] [SECTION ...]`. It needs root and a quiet machine.

One trainer rank and its readers are each in a network namespace, on a bridge, with TCP between them. The trainer's
uplink is capped with tbf, and bytes come from its interface's counter. Every round's weights are checked by hash.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import deltas_codec, deltas_engines
from benchmarks.deltas_actors import RATES, Reader, Trainer, make_steps
from benchmarks.side_by_side import LARGE, decoder
from mx_plugins.testing.remote import Remote

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from network import Network

ONLY_TCP = {"UCX_TLS": "tcp", "NIXL_UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
"""Shared memory would go round the cap."""
USUAL = 1e-5
"""The learning rate that changes about 1.7% of the values."""
SECTIONS = ["codec", "links", "tp", "dense", "host", "1.2b", "engines"]


class Round(NamedTuple):
    """One version, from the end of its step until every reader has installed it."""

    seconds: float
    sent: int
    blocked: float
    share: float


class Fleet:
    """A trainer and eight readers on hosts of their own, and a ninth reader on the trainer's."""

    def __init__(self, stack, folder, rounds):
        network = stack.enter_context(closing(Network()))
        self.home = network.add_host()
        self.folder = folder
        self.rounds = rounds

        def actor(kind, host, env, *args):
            return stack.enter_context(Remote(kind, *args, env=env, namespace=host.namespace))

        self.trainer = actor(Trainer, self.home, ONLY_TCP, self.home.address)
        self.readers = [actor(Reader, network.add_host(), ONLY_TCP) for _ in range(8)]
        self.local_trainer = actor(Trainer, self.home, {}, "127.0.0.1")
        self.local_reader = actor(Reader, self.home, {})

    def cap(self, gbits):
        burst = max(int(gbits * 1e9 / 8 / 1000), 1 << 17)
        rule = f"tbf rate {gbits}gbit burst {burst} limit 64mb"
        subprocess.run(f"tc -n {self.home.namespace} qdisc replace dev eth0 root {rule}".split(), check=True)

    def sent(self):
        shown = subprocess.check_output(f"ip -n {self.home.namespace} -j -s link show eth0".split())
        return json.loads(shown)[0]["stats64"]["tx"]["bytes"]

    @contextmanager
    def run(self, count, gbits, *, shapes=None, tp=1, **settings):
        """Yields a function that times steps of one kind. Without a cap, all is on one host."""
        trainer, readers = (self.trainer, self.readers[:count]) if gbits else (self.local_trainer, [self.local_reader])
        if gbits:
            self.cap(gbits)
        url, shapes, self.nbytes = trainer.begin(self.folder, shapes, {"rollout_tp": tp} | settings)
        for call in [each.start("begin", url, shapes, rank % tp, tp) for rank, each in enumerate(readers)]:
            call.result()

        def one_round(change):
            step = trainer.train(change)
            before = self.sent()
            calls = [reader.start("pull", step) for reader in readers]
            time.sleep(0.05)
            ended, blocked = trainer.publish()
            installed, shares = zip(*(call.result() for call in calls), strict=True)
            sent = self.sent() - before
            expected = trainer.hashes(tp)
            assert all(reader.hash() == expected[rank % tp] for rank, reader in enumerate(readers))
            return Round(max(installed) - ended, sent, blocked, max(shares))

        def measure(change, rounds=self.rounds, warm_up=2):
            timed = [one_round(change) for _ in range(warm_up + rounds)][warm_up:]
            return Round(*map(statistics.median, zip(*timed, strict=True)))

        self.full = one_round(None)
        assert not gbits or self.full.sent >= self.nbytes * count / tp, "the bytes went round the link"
        yield measure
        for each in [*readers, trainer]:
            each.end()

    def link_row(self, title, count, gbits, result):
        wire = count * self.nbytes * 8 / gbits / 1e9
        times = f"{result.seconds:.3f} | {wire:.2f} | {wire / result.seconds:.1f}x"
        sizes = f"{result.sent / 1e6:.2f} | {count * self.nbytes / result.sent:.0f}x"
        print(f"| {title} | {count} | {gbits} | {result.share:.2%} | {times} | {sizes} |", flush=True)


def heading(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def link_heading():
    heading("Step", "Readers", "Gbit/s", "Changed", "Seconds", "Whole reads' wire time", "Faster", "MB sent", "Fewer")


def links(fleet):
    link_heading()
    for count, gbits, rates in [(8, 1, RATES), (1, 1, RATES), (8, 10, [USUAL])]:
        with fleet.run(count, gbits) as measure:
            for rate in rates:
                fleet.link_row(f"SmolLM2, lr {rate:g}", count, gbits, measure(rate))


def large(fleet, shapes):
    link_heading()
    with fleet.run(1, 1, shapes=shapes) as measure:
        fleet.link_row("1.2B, synthetic", 1, 1, measure("synthetic", rounds=3, warm_up=1))


def tensor_parallel(fleet):
    sent = {}
    for tp in (1, 4):
        with fleet.run(tp, 10, tp=tp, deltas="on") as measure:
            sent[tp] = measure(USUAL, rounds=1).sent
    print(f"\nWith rollout_tp=4, a TP4 reader fetches {sent[4] / sent[1]:.2f}x its share of the delta.")


def dense(fleet):
    heading("Step", "Readers", "Gbit/s", "`off`, seconds", "`auto`", "`auto` / `off`")
    for count, gbits, rounds in [(1, 10, fleet.rounds), (8, 10, 3), (1, 1, 1)]:
        seconds = {}
        for mode in ("off", "auto"):
            with fleet.run(count, gbits, deltas=mode) as measure:
                for change in (1e-4, "everything"):
                    seconds[change, mode] = measure(change, rounds, warm_up=1).seconds
        for change, title in [(1e-4, "lr 0.0001"), ("everything", "Everything changed")]:
            off, auto = seconds[change, "off"], seconds[change, "auto"]
            print(f"| {title} | {count} | {gbits} | {off:.3f} | {auto:.3f} | {auto / off:.2f} |", flush=True)


def one_host(fleet):
    heading("On one host", "Trainer blocked, ms", "Step end to installed, ms")
    for mode in ("off", "auto", "on"):
        with fleet.run(1, None, deltas=mode) as measure:
            result = measure(USUAL, rounds=3 * fleet.rounds)
        print(f"| `{mode}` | {result.blocked * 1e3:.1f} | {result.seconds * 1e3:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deltas", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--small", action="store_true", help="two layers and one round, to try it out")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    chosen = args.sections or SECTIONS
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if set(chosen) - {"1.2b", "engines"}:
            with Remote(make_steps, folder, args.small) as maker:
                maker.made.result()
        if "codec" in chosen:
            deltas_codec.report(folder)
        shapes = decoder(2, 1024, 256, 4096, 16384) if args.small else LARGE
        timed = {"links": links, "tp": tensor_parallel, "dense": dense, "host": one_host}
        timed["1.2b"] = lambda fleet: large(fleet, shapes)
        if names := [name for name in timed if name in chosen]:
            fleet = Fleet(stack, folder, rounds=1 if args.small else 5)
            for name in names:
                timed[name](fleet)
    if "engines" in chosen:
        deltas_engines.report(args.small)


if __name__ == "__main__":
    main()

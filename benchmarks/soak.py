"""Two ranks publish flat out to four readers, three of which are killed or frozen at random. Every pull is checked.

In the first half the trainer is killed too, in mid-step, and restarted from another step. Each process that lives
through the second half is measured once it is warm, and at the end.
"""

import ctypes
import gc
import random
import tempfile
import time
from contextlib import ExitStack

import psutil

from mx_plugins import ControlServer
from mx_plugins.testing.actors import Actor, Reader, Trainer
from mx_plugins.testing.remote import Remote

READER_TIMEOUT = 3
"""Also the length of a reader's lease, which a killed one leaves behind."""


class Server(Actor):
    def __init__(self):
        super().__init__()
        self.server = ControlServer(port=0)


def usage(_):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    return process.memory_full_info().uss / 2**20, process.num_threads(), process.num_fds()


def deltas_taken(reader):
    return reader.deltas


def address(server):
    return server.server.address


def soak(versions, between_faults, seed, most_seconds, deltas=False):
    """Returns the pulls checked, the readers' and the trainer's faults, and what each lasting process uses."""
    rng, end = random.Random(seed), time.monotonic() + most_seconds
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(Remote(Server))
        url = server.apply(address)

        def reader():
            remote = stack.enter_context(Remote(Reader, "soak", url, READER_TIMEOUT, deltas))
            remote.follow()
            return remote

        def trainer(run):
            store, step, settings = f"{folder}/{run}", rng.randrange(1000), {"model_name": "soak", "server_url": url}
            settings["deltas"] = "on" if deltas else "auto"
            return [stack.enter_context(Remote(Trainer, rank, 2, store, step, settings)) for rank in range(2)]

        ranks, readers = trainer(0), [reader() for _ in range(4)]
        thaws, pulls, faults, kills, earlier, warm = {}, 0, 0, 0, 0, None

        def usages():
            lasting = {"server": server, "rank 0": ranks[0], "rank 1": ranks[1], "reader": readers[0]}
            return {name: each.apply(usage) for name, each in lasting.items()}

        def thaw(now):
            for index in [index for index, due in thaws.items() if due <= now]:
                readers[index].process.resume()
                del thaws[index]

        while (made := earlier + ranks[0].stats()["mx/version"]) < versions:
            assert time.monotonic() < end, f"only {made} versions in {most_seconds} s"
            if warm is None and made >= 0.6 * versions:
                warm = usages()
            calls = [rank.start("train", 20, pause=0.002) for rank in ranks]
            time.sleep(rng.uniform(0, 0.05))
            thaw(time.monotonic())
            index = rng.randint(1, 3)
            if made > (faults + 1) * between_faults and index not in thaws and readers[index].progress():
                faults += 1
                if rng.random() < 0.5:
                    pulls += readers[index].progress()
                    time.sleep(rng.uniform(0, 0.02))
                    readers[index].kill()
                    readers[index] = reader()
                else:
                    readers[index].process.suspend()
                    thaws[index] = time.monotonic() + rng.uniform(0, 2 * READER_TIMEOUT)
            if (kills + 1) * 2 * between_faults < made < versions / 2:
                for rank in rng.sample(ranks, 2):
                    rank.kill()
                    time.sleep(rng.uniform(0, 0.1))
                kills, earlier = kills + 1, made
                ranks = trainer(kills)
                continue
            for call in calls:
                call.result()
        thaw(float("inf"))
        last = usages()
        for call in [rank.start("finish") for rank in ranks]:
            call.result()
        step = ranks[0].at()
        pulls += readers[0].reach(step)[1] + sum(each.progress() for each in readers[1:])
        assert (readers[0].apply(deltas_taken) > readers[0].progress() / 4) == deltas, "deltas were not used as set"
        return pulls, faults, kills, {name: (warm[name], last[name]) for name in last}


def report(versions=10_000):
    for deltas in (False, True):
        report_one(versions // 4 if deltas else versions, deltas)


def report_one(versions, deltas):
    start = time.monotonic()
    pulls, faults, kills, usages = soak(versions, 100, 0, 1800, deltas)
    title = "Soak with deltas" if deltas else "Soak"
    print(f"\n{title}: {versions} versions and {pulls} exact pulls in {time.monotonic() - start:.0f} s")
    print(f"{faults} readers killed or frozen, {kills} trainers killed\n")
    print("| Process | MiB | Threads | Descriptors |\n|---|---|---|---|")
    for name, (warm, last) in usages.items():
        print(f"| {name} | " + " | ".join(f"{a:.0f} to {b:.0f}" for a, b in zip(warm, last, strict=True)) + " |")

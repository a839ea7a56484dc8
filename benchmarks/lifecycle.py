"""How often a version is READY, what a distant control plane costs a step, and what a crowd costs rank 0."""

import queue
import resource
import socket
import statistics
import threading
import time
from contextlib import closing, contextmanager, suppress
from unittest.mock import patch

import torch

from mx_plugins import ControlServer, MxError, PublishConfig, Publisher
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.staging import Staging
from mx_plugins.subscribe.run_client import RunClient
from mx_plugins.subscribe.worker import Job
from mx_plugins.testing.actors import Actor
from mx_plugins.testing.remote import Remote


class LateGpu:
    """Steps take `seconds` each and run in order, while the host enqueues up to `ahead` of them."""

    def __init__(self, seconds, ahead):
        self.seconds, self.ends = seconds, [0.0] * ahead

    def enqueue_step(self):
        sleep_until(self.ends.pop(0) if len(self.ends) > 1 else self.ends[0])
        self.ends.append(max(self.ends[-1], time.monotonic()) + self.seconds)

    def mark_stream(self):
        end = self.ends[-1]
        return lambda: sleep_until(end)


def sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


@contextmanager
def sampling(url, run_id):
    """Yields a list that is filled with whether some version is READY. Ids rise, so the search runs upwards."""
    samples, stop = [], threading.Event()

    def sample():
        first = 1
        with closing(Control(url, "m", pb.GENERATOR, "sampler")) as client:
            while not stop.wait(0.005):
                number = first
                while (version := client.version(f"m/{run_id}/{number}")) and version.state != pb.READY:
                    first += version.state == pb.RELEASING and number == first
                    number += 1
                samples.append(version is not None)

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


@contextmanager
def delaying(url, delay):
    """A proxy that holds each answer back for `delay[0]` seconds."""

    def forward(source, pending, late):
        with suppress(OSError):
            while data := source.recv(65536):
                pending.put((time.monotonic() + delay[0] * late, data))
        pending.put(None)

    def send(pending, target):
        with suppress(OSError), target:
            while item := pending.get():
                sleep_until(item[0])
                target.sendall(item[1])

    def accept():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", int(url.split(":")[1])))
                for source, target, late in ((near, far, False), (far, near, True)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    pending = queue.SimpleQueue()
                    threading.Thread(target=forward, args=[source, pending, late], daemon=True).start()
                    threading.Thread(target=send, args=[pending, target], daemon=True).start()

    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


class Trainer(Actor):
    """One rank that also hosts the control plane."""

    def __init__(self):
        super().__init__()
        self.server, self.state, self.step = ControlServer(port=0), {"w": torch.zeros(1 << 20)}, 0
        self.publisher = None

    def address(self):
        return self.server.address

    def bind(self, url):
        self.publisher = Publisher(PublishConfig(model_name="m", server_url=url))
        self.publisher.bind(self.state)
        for _ in range(4):  # The first publishes also run the checks.
            self.publish(wait=True).wait()

    def publish(self, wait=False):
        self.step += 1
        self.state["w"].fill_(self.step)
        return self.publisher.publish(self.step, wait=wait)

    def publish_one(self):
        self.publish(wait=True).wait()


def late_copies(late, steps=20):
    """Returns the share of the time for which a version is READY, and the steps skipped."""
    trainer, gpu = Trainer(), LateGpu(0.5, late + 1)
    trainer.bind(trainer.address())
    run_id = trainer.publish(wait=True).version_id.split("/")[1]
    with trainer.server, trainer.publisher, patch.object(Staging, "mark_stream", lambda _: gpu.mark_stream()):
        with sampling(trainer.address(), run_id) as samples:
            for _ in range(steps):
                gpu.enqueue_step()
                publication = trainer.publish()
            publication.wait()
        return statistics.mean(samples), trainer.publisher.stats.skips


def distant_plane(round_trip, steps=15):
    """Returns the median and the most milliseconds that a step of 1 s loses, and how many are published."""
    trainer, delay, lost, published = Trainer(), [0.0], [], 0
    with trainer.server, delaying(trainer.address(), delay) as distant:
        trainer.bind(distant)
        delay[0] = round_trip
        for _ in range(steps):
            time.sleep(1)
            start = time.perf_counter()
            published += trainer.publish().version_id is not None
            lost.append(1e3 * (time.perf_counter() - start))
        delay[0] = 0.0
        trainer.publisher.close()
    return statistics.median(lost), max(lost), f"{published} of {steps}"


def crowd(followers, seconds=40):
    """Followers with connections of their own, which report each version as installed and read no bytes.

    Returns rank 0's threads before and with them, its idle share of a core, and the seconds for all to hear of a step.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    heard, jobs = queue.SimpleQueue(), [Job(bool) for _ in range(followers)]

    def follow(job):
        with closing(Control(url, "m", pb.GENERATOR, "crowd")) as control, suppress(MxError):
            run = RunClient(control, following=True)
            with closing(run):
                while True:
                    run.installed(run.next(job, Deadline(3600), min_step=None, newer=True))
                    heard.put(None)

    def wait_for_all():
        for _ in jobs:
            heard.get(timeout=120)

    with Remote(Trainer) as trainer:
        url = trainer.address()
        trainer.bind(url)
        before = trainer.process.num_threads()
        threads = [threading.Thread(target=follow, args=[job]) for job in jobs]
        try:
            for thread in threads:
                thread.start()
            wait_for_all()
            start = time.monotonic()
            trainer.publish_one()
            wait_for_all()
            told = time.monotonic() - start
            used = sum(trainer.process.cpu_times()[:2])
            time.sleep(seconds)
            share = (sum(trainer.process.cpu_times()[:2]) - used) / seconds
            return before, trainer.process.num_threads(), share, told
        finally:
            for job, thread in zip(jobs, threads, strict=True):
                job.cancel()
                thread.join()


def report():
    print("\n| Copies complete | A version is READY | Steps skipped |\n|---|---|---|")
    for late in (1, 3):
        share, skips = late_copies(late)
        print(f"| {late} steps late | {share:.2%} | {skips} |", flush=True)
    print("\n| Round trip, ms | A step loses, ms | At most | Published |\n|---|---|---|---|")
    for round_trip in (0.0, 0.05, 0.3):
        median, most, published = distant_plane(round_trip)
        print(f"| {1e3 * round_trip:.0f} | {median:.1f} | {most:.1f} | {published} |", flush=True)
    before, after, share, told = crowd(1000)
    print(f"\nWith 1,000 followers rank 0 has {after} threads ({before} without), and idles at {share:.1%} of a core.")
    print(f"They have all heard of a new version, and reported back, after {told:.1f} s.")

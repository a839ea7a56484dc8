"""Real SGLang servers on a CPU, from the official wheel."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from support import until
from vllm_models import flags
from vllm_server import PROMPT

from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, free_port

KEY = "key-of-the-tests"
HERE = Path(__file__).parent
ENVIRONMENT = LOCAL_ENVIRONMENT | {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join(map(str, [HERE.parent, HERE / "sglang_cpu"])),
    "SGLANG_ADMIN_API_KEY": KEY,
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2])),
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": os.devnull,
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
OPTIONS = {
    "host": "127.0.0.1",
    "device": "cpu",
    "dtype": "bfloat16",
    "attention_backend": "torch_native",
    "context_length": 256,
    "max_total_tokens": 2048,
    "disable_custom_all_reduce": True,
    "disable_overlap_schedule": True,
    "skip_server_warmup": True,
    "skip_tokenizer_init": True,
    "sleep_on_idle": True,
}


def python():
    return Path(os.environ["MX_SGLANG_ENV"], "bin", "python")


class Forker:
    """Starts servers within seconds."""

    def __init__(self):
        self.process = subprocess.Popen(
            [python(), HERE / "sglang_cpu" / "forking.py"],
            env={**os.environ, **ENVIRONMENT},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, arguments, log, variables):
        print(json.dumps({"arguments": arguments, "log": str(log), "variables": variables}), file=self.process.stdin)
        self.process.stdin.flush()
        return int(next(line for line in self.process.stdout if line.startswith("started")).split()[1])

    def close(self):
        self.process.communicate()


def start_plainly(arguments, log, variables):
    """As users do, with the plugin found by its entry point in each process."""
    with open(log, "w") as output:
        command = [python(), "-m", "sglang.launch_server", *arguments]
        environment = {**os.environ, **ENVIRONMENT, **variables}
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True).pid


class Sglang:
    """One server. `start` is `Forker.start` or `start_plainly`, and `options` are those of the command."""

    def __init__(self, start, folder, log, variables=None, **options):
        self.log = Path(log)
        self.port = options.pop("port", None) or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        arguments = flags(OPTIONS | {"model_path": folder, "port": self.port} | options)
        self.process = psutil.Process(start(arguments, log, variables or {}))
        headers = {"Authorization": f"Bearer {KEY}", "Connection": "close"}
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, headers=headers)

    def until(self, condition, seconds=60):
        """The condition's first true value, or an error with the end of the log."""

        def check():
            assert self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
            return condition()

        try:
            return until(check, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log.read_text()[-8000:]}") from None

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/ready").is_success
        return False

    def started(self):
        self.until(self.is_ready, 300)
        return self

    def post(self, route, **body):
        reply = self.http.post(route, json=body)
        assert reply.is_success, reply.text + self.log.read_text()[-8000:]
        return reply.json()

    def checksums(self):
        """SGLang's own hash of each weight and buffer, for each worker."""
        return [rank["checksums"] for rank in self.post("/weights_checker", action="checksum")["ranks"]]

    def generate(self, tokens=1, prompt=PROMPT, engine=None):
        """In the form of a vLLM choice, so that one judge serves both."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        reply = self.post(
            "/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True, routed_dp_rank=engine
        )
        facts = reply["meta_info"]
        return {
            "token_ids": reply["output_ids"],
            "logprobs": {"token_logprobs": [entry[0] for entry in facts["output_token_logprobs"]]},
            "weight_versions": facts["weight_versions"],
            "cached_tokens": facts["cached_tokens"],
        }

    def label(self):
        return self.http.get("/model_info").json()["weight_version"]

    def close(self):
        self.http.close()
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            family = [self.process, *self.process.children(recursive=True)]
            os.killpg(self.process.pid, signal.SIGKILL)
            psutil.wait_procs(family[:1], 10)

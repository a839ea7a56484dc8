"""The engine versions that are tested, and what to say of others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec

logger = logging.getLogger(__name__)

TESTED = {
    "torchtitan": {"torchtitan": ["0.4.0", "0.5.0"]},
    "megatron": {"megatron-bridge": ["0.8.0"], "megatron-core": ["0.21.0"]},
    "transformers": {"transformers": ["5.23.0"]},
    "verl": {"verl": ["0.9.1"]},
}
"""By extra, which is also the name that the engine is imported under."""

VLLM_RELEASE = "0.36"
"""The only one that the plugin runs in. It rests on vLLM's load plans, which are internal."""
VLLM_LOAD_FORMAT = "mx_plugins"

SGLANG_RELEASE = "1.0.1"
"""The only one that the plugin runs in. It rests on the scheduler's internals."""
SGLANG_HANDLER = "mx_plugins"


def is_supported_sglang(release: str) -> bool:
    return release.partition("+")[0].partition(".post")[0] == SGLANG_RELEASE


def installed_version(package: str) -> str | None:
    return next((found.version for found in distributions(name=package)), None)


def install_command(extra: str) -> str:
    return f"in the mx_plugins clone, run: pip install '.[{extra}]'"


def untested(engine: str) -> str | None:
    """What is installed and is not tested, in words."""
    problems = [
        f"{package} {version or 'of unknown version'} is not tested with mx_plugins, only {' and '.join(tested)}"
        for package, tested in TESTED[engine].items()
        if (version := installed_version(package) or "").partition("+")[0] not in tested
    ]
    return "; ".join(problems) or None


@contextmanager
def importing(engine: str) -> Iterator[None]:
    """Around the imports of an engine's hooks."""
    if find_spec(engine) is None:
        raise ModuleNotFoundError(f"mx_plugins.{engine} needs its engine; {install_command(engine)}", name=engine)
    problem = untested(engine)
    try:
        yield
    except ImportError as error:
        if problem is None:
            raise
        raise ImportError(f"{error}. {problem}; for a tested one, {install_command(engine)}") from error
    if problem:
        logger.warning("%s. Set verify=true once, to compare what is published with the engine's own export", problem)

"""Which way imports run, and what users are told of missing and untested engines."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mx_plugins import engines

PACKAGE = Path(engines.__file__).parent
BASE = {"arguments", "config", "engines", "errors"}
CORE = BASE | {"checkpoint", "delta", "layout", "protocol", "transport"}
MAY_IMPORT = {
    "errors": set(),
    "engines": set(),
    "arguments": {"errors"},
    "config": {"arguments", "errors", "protocol", "transport"},
    "checkpoint": BASE | {"layout"},
    "delta": {"errors", "layout"},
    "layout": {"config", "errors"},
    "protocol": {"arguments", "errors"},
    "transport": {"errors", "protocol"},
    "publish": CORE,
    "subscribe": CORE,
    "torchtitan": BASE | {"checkpoint", "layout", "publish"},
    "megatron": BASE | {"checkpoint", "layout", "publish"},
    "transformers": BASE | {"checkpoint", "layout", "publish"},
    "serving": CORE | {"subscribe"},
    "vllm": BASE | {"layout", "serving"},
    "sglang": BASE | {"serving"},
    "verl": CORE | {"megatron", "publish", "subscribe"},
    "cli": CORE | {"serving", "subscribe"},
    "__init__": CORE | {"publish", "serving", "subscribe"},
}
ONLY_IN = {
    "megatron": ("megatron/", "testing/"),
    "torchtitan": ("torchtitan/", "testing/"),
    "accelerate": ("transformers/", "testing/"),
    "trl": (),
    "nixl": ("transport/nixl.py",),
    "grpc": ("protocol/rpc.py", "protocol/polling.py"),
    "modelexpress": ("testing/",),
    "modelexpress_rl": ("testing/",),
    "vllm": ("vllm/", "testing/"),
    "sglang": ("sglang/",),
    "verl": ("verl/",),
    "ray": (),
}


def imports():
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                for alias in node.names:
                    yield (
                        str(file.relative_to(PACKAGE)),
                        f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."),
                    )


def test_imports_run_one_way():
    parts, wrong = {path.stem for path in PACKAGE.iterdir()}, set()
    for file, (top, *rest) in imports():
        own = file.partition("/")[0].removesuffix(".py")
        if top == "mx_plugins" and own != "testing":
            part = rest[0] if rest and rest[0] in parts else "public names"
            allowed = MAY_IMPORT[own] | {own} | ({"public names"} if own == "cli" else set())
            if part not in allowed and (file, part) != ("cli/demo.py", "testing"):
                wrong.add((file, part))
        elif not file.startswith(ONLY_IN.get(top, "")):
            wrong.add((file, top))
    assert wrong == set()


@pytest.mark.parametrize("engine", engines.TESTED)
def test_a_missing_engine_names_the_install_command(engine):
    use = "import mx_plugins.verl.engine" if engine == "verl" else f"import mx_plugins; mx_plugins.{engine}"
    script = f"import sys; sys.modules[{engine!r}] = None; {use}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.strip().endswith(f"pip install '.[{engine}]'")


def test_an_untested_engine_version_is_named(tmp_path, monkeypatch, caplog):
    assert {engines.untested(engine) for engine in engines.TESTED} == {None}
    (info := tmp_path / "torchtitan-0.9.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torchtitan\nVersion: 0.9.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    message = "torchtitan 0.9.1 is not tested with mx_plugins, only 0.4.0 and 0.5.0"
    with engines.importing("torchtitan"):
        pass
    assert caplog.messages[0].startswith(message)
    with pytest.raises(ImportError, match=f"cannot import name 'Optim'. {message}"), engines.importing("torchtitan"):
        raise ImportError("cannot import name 'Optim'")


def test_the_docs_links_lead_somewhere():
    for page in [PACKAGE.parent / "README.md", *PACKAGE.parent.glob("docs/*.md")]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name

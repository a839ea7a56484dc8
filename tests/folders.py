"""Helpers for the tests of checkpoint folders."""

import json

from safetensors.torch import load_file

from mx_plugins.checkpoint.assets import Assets
from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.folder import Folder
from mx_plugins.checkpoint.folder_index import INDEX


def write(folder, state, step=0, assets=None, file_bytes=1 << 30):
    """What `pull` does with a version, without the network."""
    contents = Contents(
        {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()},
        {name: tensor.data_ptr() for name, tensor in state.items()},
    )
    with Folder(folder, assets and Assets(str(assets)), file_bytes) as target:
        written = target.write(
            contents, lambda names: {name: state[name].contiguous() for name in names}, lambda *_: None
        )
        target.commit(written, f"v{step}", step)


def files_in(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def texts(folder):
    """The files that are neither weights nor their index."""
    files = (file for file in folder.iterdir() if file.is_file() and ".safetensors" not in file.name)
    return {file.name: file.read_text() for file in files}


def indexed(folder):
    """The weights, as a loader that goes by the index finds them."""
    files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def stored(folder):
    files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    assert files == {file.name for file in folder.glob("*.safetensors")}
    return indexed(folder)


def step_of(folder):
    return json.loads((folder / INDEX).read_text())["metadata"]["mx_plugins"]["step"]

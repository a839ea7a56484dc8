"""Which assets a folder gets with a version, given those that it has."""

import hashlib
import json
import logging
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from mx_plugins.checkpoint.assets import Assets, read_config
from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.disk import digest
from mx_plugins.checkpoint.fit import Config, MisfitError, fit
from mx_plugins.checkpoint.folder_index import CONFIG, Mark, OwnFiles, read_index
from mx_plugins.errors import ConfigError

logger = logging.getLogger(__name__)


class AssetStager:
    """Checks one version against the config that it will be loaded with, and stages the assets that have to change.

    Without a source, the folder keeps the assets that it has for as long as they fit.
    """

    def __init__(self, folder: Path, staging: Path, source: Assets | None, contents: Contents) -> None:
        self._folder = folder
        self._staging = staging
        self._source = source
        self._contents = contents
        index = read_index(folder)
        self._own = OwnFiles.named_in(index)
        self._mark = index.mark if index else Mark("", None)
        """The old version's, which `stage` turns into the new one's."""
        self._config_is_ours = self._own.has_asset(folder / CONFIG)
        self._config_is_users = os.path.lexists(folder / CONFIG) and not self._config_is_ours

    def stage(self) -> Mark:
        """Returns the mark for the next index, still with the old version's id and step.

        Raises:
            ConfigError: The weights do not fit the source's config, or one that the user has put in the folder.
        """
        if self._source:
            self._stage_files(self._source)
        if self._mark.checked != self._fingerprint(self._folder / CONFIG):
            self._mark.tied = self._contents.usual_aliases()
            if self._source:
                self._fit_source(self._source.config)
            elif self._config_is_ours:
                self._fit_kept_config()
            if self._config_is_users:
                self._check_users_config()
        self._restage_config_with_other_changes()
        staged = self._staging / CONFIG
        self._mark.checked = self._fingerprint(staged if staged.exists() else self._folder / CONFIG)
        return self._mark

    def _stage_files(self, source: Assets) -> None:
        """Copy the files that the folder lacks, except the config."""
        digests = source.digests(quantised=self._contents.is_quantised())
        for name, wanted in digests.items():
            file = self._folder / name
            if file.is_file() and ((name, wanted) in self._own.assets or digest(file) == wanted):
                continue
            if os.path.lexists(file) and not self._own.has_asset(file):
                logger.warning("Keeping your own %s in place of the assets'", file)
                continue
            digests[name] = digest(shutil.copyfile(source.folder / name, self._staging / name))
        if CONFIG in self._mark.assets:
            digests[CONFIG] = self._mark.assets[CONFIG]
        self._mark.assets = digests
        self._mark.presumed_assets = {}

    def _fit_source(self, config: Config) -> None:
        try:
            self._fit(config)
        except MisfitError as error:
            raise ConfigError(f"the assets are another model's: {error}") from None

    def _fit_kept_config(self) -> None:
        try:
            self._fit(read_config(self._folder))
        except (MisfitError, ValueError) as error:
            logger.warning("Dropping the assets in %s, which are another model's: %s", self._folder, error)
            self._mark.assets = {}
            self._mark.presumed_assets = {}

    def _fit(self, config: Config) -> None:
        fitted = fit(config, self._contents)
        self._mark.tied = fitted.tied
        if not self._source and fitted.config == config:
            return
        data = json.dumps(fitted.config, indent=2).encode()
        self._mark.assets[CONFIG] = hashlib.sha256(data).hexdigest()
        self._mark.presumed_assets.pop(CONFIG, None)
        file = self._folder / CONFIG
        if file.is_file() and file.read_bytes() == data:
            return
        if self._config_is_users:
            logger.warning("Keeping your own %s in place of the assets'", file)
        else:
            (self._staging / CONFIG).write_bytes(data)

    def _check_users_config(self) -> None:
        file = self._folder / CONFIG
        try:
            config = read_config(self._folder)
        except (OSError, ValueError):  # What cannot be read cannot be loaded wrongly either.
            return
        try:
            self._mark.tied = fit(config, self._contents, may_change=False).tied
        except MisfitError as error:
            raise ConfigError(f"your own {file} does not fit the weights: {error}. Change or remove it") from None

    def _restage_config_with_other_changes(self) -> None:
        """A staged config is absent from the folder during the update, so nothing loads with a mixture of assets."""
        listed = self._mark.assets.keys() | self._mark.presumed_assets.keys()
        others_change = any(self._staging.iterdir()) or not self._own.asset_names() <= listed
        if others_change and self._config_is_ours and CONFIG in listed and not (self._staging / CONFIG).exists():
            shutil.copyfile(self._folder / CONFIG, self._staging / CONFIG)

    def _fingerprint(self, config: Path) -> str:
        """Of all that the checks depend on. It spares later pulls the import of transformers, which takes seconds."""
        parts = (
            self._source.config if self._source else None,
            digest(config) if config.is_file() else None,
            [(name, tuple(shape), dtype) for name, (shape, dtype) in self._contents.tensors.items()],
            self._contents.ties(),
            find_spec("transformers") is not None,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

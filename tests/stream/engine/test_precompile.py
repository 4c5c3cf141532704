"""The subprocesses that compile kernels in parallel."""

import os
import subprocess
import sys

import msgspec
from nextapp.stream.engine.precompile import _remove_plugins
from nextapp.stream.settings import EngineSettings


def test_subprocess_compiles_only_the_kernels_that_it_claims(tmp_path):
    (tmp_path / "settings").write_bytes(msgspec.msgpack.encode(EngineSettings(models=("recent",))))
    # A subprocess claims a kernel by deleting the file that has the kernel's name.
    (tmp_path / "nextapp.models.baselines._rank_by_recency").touch()
    environment = os.environ | {"NEXTAPP_CACHE": str(tmp_path / "cache")}

    subprocess.run([sys.executable, "-m", "nextapp.stream.engine.warmup", tmp_path], env=environment, check=True)

    compiled_kernels = [index_path.name.partition("-")[0] for index_path in tmp_path.rglob("*.nbi")]
    assert compiled_kernels == ["baselines._rank_by_recency"]
    assert not list(tmp_path.glob("nextapp.*"))


def test_subprocess_settings_exclude_plugins_and_their_options():
    settings = EngineSettings(
        models=("plugins:First", "ct"), add_models=("plugins:Second",), options={"plugins:First": {"key": "secret"}}
    )
    assert _remove_plugins(settings) == EngineSettings(models=("ct",))

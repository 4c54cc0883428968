"""What postrain.compat.hydra assumes of Hydra, and why it is needed."""

import subprocess
import sys

import hydra
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from postrain.compat.hydra import is_builtin_plugin, parse_command_line, using_command_line, using_config_reader
from tests.compat import signatures
from tests.compat.probes import changed_signatures, parameters


def composed(folder, *overrides, **options):
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        return hydra.compose(overrides=list(overrides), **options)


def test_hydras_functions_have_the_parameters_that_are_assumed():
    assert not changed_signatures(signatures.HYDRA)


def test_the_module_loads_neither_torch_nor_ray():
    program = "import sys, postrain.compat.hydra, postrain.run; print(*{'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


def test_hydra_main_can_be_given_a_command_line_only_through_sys_argv():
    assert parameters("hydra:main") == "config_path config_name version_base"
    before = list(sys.argv)
    with using_command_line(["program", "-m", "a=1,2"]):
        arguments = parse_command_line()
    assert arguments.multirun
    assert arguments.overrides == ["a=1,2"]
    assert sys.argv == before


def test_hydras_own_reader_nests_an_experiment_without_a_package_line(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("steps: 3")
    assert composed(tmp_path, "+experiment=mine") == {"experiment": {"steps": 3}}


def test_another_reader_gets_the_files_of_folders_and_packages_for_the_block_only(tmp_path):
    (tmp_path / "mine.yaml").write_text("read_by: hydra")
    schemes = set()

    def read(source, config_path):
        schemes.add(source.scheme())
        settings = {"read_by": "postrain"} if config_path.startswith("mine") else {}
        return ConfigResult(source.provider, source.full_path(), OmegaConf.create(settings), {"package": None})

    with using_config_reader(read):
        assert composed(tmp_path, config_name="mine") == {"read_by": "postrain"}
    assert schemes == {"file", "pkg"}
    assert composed(tmp_path, config_name="mine") == {"read_by": "hydra"}


def test_hydras_default_launcher_and_sweeper_count_as_built_in(tmp_path):
    own = composed(tmp_path, return_hydra_config=True).hydra
    assert is_builtin_plugin(own.launcher._target_)
    assert is_builtin_plugin(own.sweeper._target_)
    assert not is_builtin_plugin("hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher")

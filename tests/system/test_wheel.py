import subprocess
import sys
import zipfile
from pathlib import Path

from rig import ROOT, command, environment, summary


def test_the_built_wheel_trains_a_recipe_on_ray_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    installed = environment(PYTHONPATH=str(tmp_path / "site"))
    where = subprocess.check_output([sys.executable, "-c", "import trouper; print(trouper.__file__)"], env=installed)
    assert Path(where.decode().strip()).is_relative_to(tmp_path)
    done = command("train", "ppo-cartpole", "steps=1", "--out", "run", env=installed)
    assert done.returncode == 0, done.stderr
    assert summary("run")["status"] == "succeeded"

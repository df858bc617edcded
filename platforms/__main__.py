"""`python -m platforms NAME FOLDER` runs the job natively and on a platform, and compares them."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from platforms import environments
from platforms.comparison import TOLERANCE, compare
from platforms.corpora import write_corpora
from platforms.environments import Environment

OLDEST_EXTRAS = ["torch", "codecs", "parquet", "remote", "ray", "tokenizers", "praat"]
TEST_TOOLS = [
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "librosa", "msgpack", "psutil"),
    *("moto[s3]", "flask", "flask-cors"),
]
# Between them, these use each dependency, and those of each of the extras.
OLDEST_TESTS = [
    "tests/client/test_batch.py",
    "tests/cluster",
    "tests/codecs",
    "tests/corpus/test_parquet.py",
    "tests/corpus/test_shards.py",
    "tests/dsp/test_pitch.py",
    "tests/dsp/test_soxr_hq.py",
    "tests/io/test_hub.py",
    "tests/io/test_remote.py",
    "tests/released/test_saved.py",
    "tests/sampling/test_packing.py",
    "tests/server/test_status.py",
    "tests/store",
    "tests/stream/test_tokenizer_file.py",
    "tests/tools/test_commands.py",
    "tests/wire",
]


def run_job(environment: Environment, corpora: Path) -> dict[str, np.ndarray]:
    folder = environment.folder / "job"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(corpora, folder)
    shutil.copytree(Path(__file__).with_name("job"), folder, dirs_exist_ok=True)
    environment.run("run.py", cwd=folder)
    with np.load(folder / "results.npz") as results:
        return dict(results)


def check_job(environment: Environment) -> None:
    with tempfile.TemporaryDirectory() as corpora:
        write_corpora(Path(corpora))
        actual = run_job(environment, Path(corpora))
        native = environments.native(environment.folder / "native")
        differences = compare(run_job(native, Path(corpora)), actual)
    print(f"The largest differences from the native run, in {len(actual)} arrays:")
    for field, difference in differences.items():
        print(f"  {field:20} {difference:.1e}")
    if not all(difference <= TOLERANCE for difference in differences.values()):
        sys.exit(f"Failed: the limit is {TOLERANCE:.0e}.")


def check_oldest(folder: Path) -> None:
    environments.check_development_requirements()
    environment = environments.oldest(folder, OLDEST_EXTRAS, TEST_TOOLS)
    check_job(environment)
    environment.run("-m", "pytest", "-q", "--numprocesses=2", "--dist=loadfile", *OLDEST_TESTS)
    # The lowest transformers of `align` needs older packages than the other extras allow.
    environment = environments.oldest(
        folder / "align", ["torch", "align"], ["pytest-timeout", "botocore"]
    )
    environment.run("-m", "pytest", "-q", "tests/dsp/test_ctc_model.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["arm", "windows", "oldest"])
    parser.add_argument("folder", type=Path, help="where everything is installed")
    options = parser.parse_args()
    folder = options.folder.resolve() / options.name
    os.environ["UV_CACHE_DIR"] = str(folder.with_name("downloads"))
    try:
        if options.name == "oldest":
            check_oldest(folder)
        else:
            check_job(getattr(environments, options.name)(folder))
    except subprocess.CalledProcessError as error:
        sys.exit(f"Failed: {error}")


if __name__ == "__main__":
    main()

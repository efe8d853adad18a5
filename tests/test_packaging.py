"""What is installed must be the whole tree, and must work away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.cli.serving import FREE_PORTS, Serve
from tests.test_imports import LINKED, ROOT


def run(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files behind and picks up those of an earlier one."""
    copy = tmp_path_factory.mktemp("source")
    for folder in ("latentserve", *LINKED):
        shutil.copytree(
            ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so both are checked."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_exactly_the_files_of_the_tree(source, wheel):
    expected = {
        str(Path("latentserve" if folder in LINKED else "") / path.relative_to(source))
        for folder in ("latentserve", *LINKED)
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert len(expected) > 100


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves(origin, source, wheel, shape, tmp_path):
    if origin == "git":
        repository = shutil.copytree(source, tmp_path / "repository", symlinks=True)
        identity = (
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        )
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            run("git", *words, cwd=repository)
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # Borrows the dependencies. That folder's own .pth files, and so the editable checkout, stay out.
    site = next(venv.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(venv / "bin/python", *install, wheel if origin == "wheel" else f"git+{repository.as_uri()}")
    where = run(
        venv / "bin/python", "-c", "import latentserve.kernels.rows as m; print(m.__file__)", cwd=tmp_path
    )
    assert where.startswith(str(site))

    program = [venv / "bin/latentserve"]
    with Serve(
        tmp_path, shape, "--load-format", "dummy", *FREE_PORTS, program=program, cwd=tmp_path
    ) as serve:
        answer = serve.wait_ready().answer()
    assert len(answer.token_ids) == 6 and answer.route.bytes_transferred > 0

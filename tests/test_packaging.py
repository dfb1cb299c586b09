import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ["server", "engine", "kernels", "parsers", "chat_templates"]


def python(*arguments, cwd):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(target, source, output):
    python("-m", "hatchling", "build", "--target", target, "--directory", output, cwd=source)
    (built,) = output.iterdir()
    return built


def test_a_wheel_built_from_the_sdist_holds_the_whole_package(tmp_path):
    with tarfile.open(build("sdist", ROOT, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, tmp_path / "wheel")) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "installed")

    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".jinja")]
    assert {f"paceline/{path.relative_to(ROOT)}" for path in files} | {"paceline/py.typed"} <= names
    metadata = {name for name in names if not name.startswith("paceline/")}
    assert all(".dist-info/" in name for name in metadata)
    assert any(name.endswith("/LICENSE") for name in metadata)
    imported = python("-c", "import paceline.server.cli as cli; print(cli.__file__)", cwd=tmp_path / "installed")
    assert imported.startswith(str(tmp_path))


def test_imports_keep_to_their_layers():
    linter = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    assert "0 broken" in python("-c", linter, "--no-cache", cwd=ROOT)


def test_kernels_is_not_a_regular_package():
    """As one, it would hide Hugging Face's `kernels` from transformers when Python runs in the checkout."""
    assert (ROOT / "kernels").is_dir()
    assert not (ROOT / "kernels" / "__init__.py").exists()

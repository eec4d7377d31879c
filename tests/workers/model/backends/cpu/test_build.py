import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch import nn

from workers.model.backends.cpu import build
from workers.model.backends.cpu.linear import pack_linears


@pytest.fixture
def source(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """A one-line stand-in for the kernels, with an empty cache."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "answer.c"
    path.write_text("int answer(void) { return 1; }")
    build._load.cache_clear()
    yield path
    build._load.cache_clear()


def restart() -> int:
    build._load.cache_clear()
    return int(build.library().answer())


def cached(source: Path) -> dict[str, int]:
    return {path.name: path.stat().st_ino for path in (source.parent / "cache" / "baton").iterdir()}


def test_a_build_is_reused_until_the_source_or_the_flags_change(source: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert restart() == 1
    first = cached(source)
    assert restart() == 1
    assert cached(source) == first
    source.write_text("#ifndef N\n#define N 2\n#endif\nint answer(void) { return N; }")
    assert restart() == 2
    monkeypatch.setenv("BATON_NATIVE_FLAGS", "-DN=3")
    assert restart() == 3


def test_builds_that_race_leave_one_whole_file(source: Path) -> None:
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: restart(), range(3))) == [1, 1, 1]
    assert len(cached(source)) == 1


def test_an_unusable_cache_folder_is_no_obstacle(source: Path) -> None:
    (source.parent / "cache").write_text("a file")
    assert restart() == 1


def test_a_damaged_cache_file_is_no_obstacle(source: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    restart()
    moved = shutil.copytree(source.parent / "cache", source.parent / "moved")  # the first file is still mapped
    next(moved.glob("baton/*.so")).write_bytes(b"")
    monkeypatch.setenv("XDG_CACHE_HOME", str(moved))
    assert restart() == 1


def test_a_failed_build_gives_the_compilers_reason(source: Path) -> None:
    source.write_text("#error out of tea")
    with pytest.raises(build.BuildError, match="out of tea"):
        build.library()


def test_without_a_compiler_the_model_is_untouched(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CC", "no-such-compiler")
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(build.BuildError, match=r"no C compiler.*no-such-compiler"):
        pack_linears(model)
    assert type(model[0]) is nn.Linear


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_kernels_share_torchs_openmp_runtime() -> None:
    build.library()
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len([path for path in mapped if Path(path).name.startswith("libgomp.so")]) == 1

"""The cache of compiled kernels, through real processes."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import cellfeed_proto
from tests import forks

PACKAGE = {
    "__init__.py": "",
    "plain.py": "STEP = 1\n",
    "forward.py": "import collections\nPair = collections.namedtuple('Pair', 'a b')\n",
    "backward.py": "import collections\nPair = collections.namedtuple('Pair', 'b a')\n",
    "callee.py": """
from cellfeed_proto.native import kernel
from tiny import plain

@kernel
def inner(x):
    return x + 10 * plain.STEP
""",
    "caller.py": """
from cellfeed_proto.native import kernel
from tiny.callee import inner
from tiny.backward import Pair as Backward
from tiny.forward import Pair as Forward

@kernel
def outer(x):
    return 2 * inner(x)

@kernel
def first(pair):
    return pair.a

@kernel
def through(pair):
    return first(pair)

@kernel
def both(one, other):
    return first(one), first(other)
""",
    "apart.py": "from cellfeed_proto.native import kernel\n\n@kernel\ndef alone():\n    return 1\n",
}
PROGRAM = """
import json, os, sys, numba, numpy as np
{before}
from tiny.caller import *
{after}
value = {call}
forms = [form for kernel in (inner, outer, first, both) for form in (kernel, kernel.callee)]
print(json.dumps([value, sum(len(form.stats.cache_misses) for form in forms)]))
"""
COMPILED, LOADED = [22, 2], [22, 0]  # outer(1) = 2 * (1 + 10), and how many signatures were compiled for it.


class Project:
    """A small package of kernels, with a cache folder and a home folder of its own."""

    def __init__(self, folder):
        self.folder, self.package, self.cache = folder, folder / "tiny", folder / "cache"
        self.package.mkdir(parents=True)
        for name, text in PACKAGE.items():
            (self.package / name).write_text(text)
        self.env = {
            **os.environ,
            "NUMBA_CACHE_DIR": str(self.cache),
            "XDG_CACHE_HOME": str(folder / "home"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def start(self, program, **env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", program]
        popen = subprocess.Popen if env else partial(forks.Forked, forks.NUMBA)
        return popen(command, cwd=self.folder, env={**self.env, **env}, text=True, **pipes)

    def run(self, call="outer(1)", before="", after="", **env):
        return finish(self.start(PROGRAM.format(call=call, before=before, after=after), **env))

    def files(self):
        return sorted(path for path in self.cache.rglob("*") if path.is_file())


def finish(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return json.loads(output)


def edit(path, old, new):
    """Keeps the file's times, as an image's layers may."""
    text, before = path.read_text(), path.stat()
    assert old in text
    path.write_text(text.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_caller_follows_its_callee_and_the_constants_that_it_names(project):
    assert project.run() == COMPILED
    edit(project.package / "callee.py", "10", "20")
    assert project.run() == [42, 2]
    edit(project.package / "plain.py", "1", "3")
    assert project.run() == [122, 2]


def test_a_real_caller_follows_an_edit_to_the_real_package(project):
    shutil.copytree(
        Path(cellfeed_proto.__file__).parent,
        project.folder / "cellfeed_proto",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    program = """
import numpy as np
from cellfeed_proto.rowcodec.lanes import count_outside
from tiny.counts import above_one
value = above_one(np.ones(64, np.uint8))
print([value, len(above_one.stats.cache_misses), len(count_outside.callee.stats.cache_misses)])
"""
    (project.package / "counts.py").write_text(
        "from cellfeed_proto.rowcodec.lanes import count_outside\nfrom cellfeed_proto.native import kernel, ptr\n"
        "@kernel\ndef above_one(values):\n    return count_outside(ptr(values, 0), len(values), 0, 1)\n"
    )
    assert [finish(project.start(program)) for _ in range(2)] == [[0, 1, 1], [0, 0, 0]]
    edit(project.folder / "cellfeed_proto/rowcodec/lanes.py", '">"', '">="')  # Now the upper bound is outside.
    assert finish(project.start(program)) == [64, 1, 1]


def test_a_process_that_outlives_an_upgrade_leaves_no_old_code_for_the_new_version(project):
    upgrade = "from pathlib import Path; p = Path('tiny/callee.py'); p.write_text(p.read_text().replace('10', '20'))"
    assert project.run(after=upgrade) == COMPILED
    assert project.run() == [42, 2]


def test_equal_kernels_share_entries_whatever_their_path_imports_and_other_modules(project):
    assert project.run(PYTHONHASHSEED="1") == COMPILED
    other = Project(project.folder / "elsewhere")
    edit(other.package / "plain.py", "\n", "\nUNUSED = 5\n")
    shared = {"NUMBA_CACHE_DIR": str(project.cache), "PYTHONHASHSEED": "2"}
    assert other.run(before="import tiny.apart, numpy.random", **shared) == LOADED
    edit(other.package / "apart.py", "1", "2")
    assert other.run(**shared) == COMPILED


def test_another_compiler_or_processor_has_entries_of_its_own(project):
    assert project.run() == COMPILED
    assert project.run(after="numba.__version__ += '.1'") == COMPILED
    assert project.run(after="import llvmlite; llvmlite.__version__ += '.1'") == COMPILED
    assert project.run(NUMBA_CPU_NAME="generic") == COMPILED
    assert project.run() == LOADED


def test_ranks_that_save_at_once_lose_and_confuse_nothing(project):
    calls = [f"float(outer(np.array([{n}], '{kind}')[0]))" for n, kind in enumerate(["i2", "i4", "f4", "f8", "f8"])]
    # Each stops before its first rename, so that all have looked in the cache before any has saved.
    pause = """
waiting = [True]
def pause(event, arguments):
    if event == "os.rename" and waiting:
        print(waiting.pop(), flush=True)
        sys.stdin.read()
sys.addaudithook(pause)
"""
    ranks = [project.start(PROGRAM.format(call=call, before="", after=pause)) for call in calls]
    assert [rank.stdout.readline() for rank in ranks] == ["True\n"] * 5
    for rank in ranks:
        rank.stdin.close()
        rank.stdin = None
    assert [finish(rank)[0] for rank in ranks] == [20, 22, 24, 26, 28]
    assert project.run(f"[{', '.join(calls)}]") == [[20, 22, 24, 26, 28], 0]
    assert len(project.files()) == 2 * 4


@pytest.mark.parametrize("forked", [False, True])
def test_kernels_compiled_in_different_processes_keep_their_own_symbols(project, forked):
    calls = ["through(Forward(1, 2))", "through(Backward(1, 2))"]
    if forked:
        project.run("0", after="\n".join(f"os.wait() if os.fork() else ({call}, os._exit(0))" for call in calls))
    else:
        assert [project.run(call) for call in calls] == [[1, 1], [2, 1]]
    assert project.run(f"[{', '.join(calls)}, *both(Forward(1, 2), Backward(1, 2))]") == [[1, 2, 1, 2], 1]


def test_a_damaged_entry_is_compiled_again_and_replaced(project):
    call = "[outer(1), outer(1.5), outer(np.int8(2)), outer(np.int16(3))]"
    assert project.run(call) == [[22, 23, 24, 26], 8]
    for paths in (project.files()[:4], project.files()[4:]):
        empty, cut, flipped, swapped = paths
        swapped.write_bytes(empty.read_bytes())
        empty.write_bytes(b"")
        cut.write_bytes(cut.read_bytes()[:-100])
        content = bytearray(flipped.read_bytes())
        content[len(content) // 4] ^= 1
        flipped.write_bytes(content)
    assert project.run(call) == [[22, 23, 24, 26], 8]
    assert project.run(call) == [[22, 23, 24, 26], 0]


@pytest.mark.parametrize("fault", ["writable by others", "another user's"])
def test_an_entry_that_another_user_could_have_written_is_not_run(project, fault):
    if fault == "another user's" and os.geteuid() != 0:
        pytest.skip("giving a file away needs root")
    assert project.run(before="os.umask(0)") == COMPILED
    assert project.run() == LOADED
    for path in project.files():
        if fault == "writable by others":
            path.chmod(0o666)
        else:
            os.chown(path, 54321, 54321)
    assert project.run() == COMPILED
    assert project.run() == LOADED


def test_a_full_disk_costs_only_the_compilation(project):
    assert project.run(after="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))") == COMPILED
    assert project.files() == []


def test_a_cache_that_is_deleted_under_a_process_fills_again(project):
    assert project.run("[outer(1.5), shutil.rmtree('cache'), outer(1)]", before="import shutil") == [[23, None, 22], 4]
    assert project.run() == LOADED


def test_the_first_usable_folder_is_taken_and_none_is_needed(project):
    # A file in a folder's place stops root too, which permissions would not.
    for place in (project.cache, project.package / "__pycache__", project.folder / "home"):
        assert project.run() == COMPILED
        assert [path.parents[2].is_relative_to(place) for path in project.folder.rglob("outer-*")] == [True]
        shutil.rmtree(place)
        place.touch()
    assert project.run() == COMPILED


def test_kernels_compiled_with_the_install_are_read_beside_another_cache_folder(project):
    assert project.run(NUMBA_CACHE_DIR="") == COMPILED
    assert project.run() == LOADED and not project.files()


def test_old_generations_are_deleted_but_not_those_in_recent_use(project):
    def age(folder, days):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (time.time() - days * 24 * 3600,) * 2)
        return folder

    project.run()
    first = age(project.files()[0].parent, 100)
    assert project.run() == LOADED
    old = [age(first.with_name(f"tiny-old{n}"), 10 + n) for n in range(20)]
    edit(project.package / "callee.py", "10", "20")
    project.run()
    assert first.exists() and [folder.exists() for folder in old] == [True] * 11 + [False] * 9

    recent = [age(first.with_name(f"tiny-recent{n}"), 1) for n in range(20)]
    edit(project.package / "callee.py", "20", "30")
    project.run()
    assert all(folder.exists() for folder in recent) and not any(folder.exists() for folder in old)


@pytest.mark.parametrize(
    "change",
    ["del numba.core.compiler.CompileResult._reduce", "numba.core.codegen.JITCPUCodegen.magic_tuple = None"],
)
def test_a_numba_with_other_private_hooks_compiles_without_a_cache(project, change):
    assert project.run(before=change) == COMPILED
    assert project.files() == []

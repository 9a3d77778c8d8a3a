"""The default thread count and the workers' CPUs, under a cgroup quota and under OpenMP."""

import importlib.util
import os
import shutil
import subprocess

import probes
import pytest

import tvmconv

UNLIMITED = 2**31 - 1

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


def create_v1_files(group, quota):
    return {f"cpu{group}/cpu.cfs_quota_us": quota, f"cpu{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "75000 50000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, UNLIMITED),
        ("0::/", {"cpu.max": "100000 0"}, UNLIMITED),
        ("0::/", {}, UNLIMITED),
        ("0::/pod/a:b c", {"pod/cpu.max": "400000 100000", "pod/a:b c/cpu.max": "300000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("5:memory:/\n4:cpu,cpuacct:/job\n0::/", create_v1_files("/job", 300_000), 3),
        ("4:cpuacct,cpu:/docker/unmounted", create_v1_files("", 250_000), 3),
        ("4:cpu:/", create_v1_files("", -1), UNLIMITED),
        ("5:cpuset:/job\n4:cpu:/", create_v1_files("/job", 100_000), UNLIMITED),
        ("", {}, UNLIMITED),
    ],
)
def test_the_cgroup_quota(tmp_path, membership, files, expected):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert probes.read_cpu_quota(tmp_path) == expected


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert probes.read_cpu_quota(tmp_path) == UNLIMITED


@needs_torch
@pytest.mark.parametrize(
    ("first_import", "environment"),
    [("torch", {"OMP_PROC_BIND": "true"}), ("tvmconv", {"OMP_PLACES": "threads"})],
)
def test_openmp_binding_restricts_neither_the_count_nor_the_workers(first_import, environment):
    script = f"""
        import os
        cpus = os.sched_getaffinity(0)
        import {first_import}, probes, tvmconv

        assert tvmconv.get_num_threads() == min(len(cpus), probes.read_cpu_quota())
        tvmconv.set_num_threads(3)
        workers = probes.collect_thread_ids(3) - {{os.getpid()}}
        assert [os.sched_getaffinity(worker) for worker in workers] == [cpus, cpus]
        assert len(os.sched_getaffinity(0)) == 1
    """
    probes.run_script(script, **environment)


@needs_torch
def test_the_default_count_never_resizes_the_team_of_pytorch():
    probes.run_script("""
        from tvmconv.runtime import launcher
        launcher._count_cpus = lambda: 4  # Two cores with SMT.
        import probes, torch

        torch.set_num_threads(2)
        torch.ones(1_000_000).sum()
        team = probes.query_threads("gettid")
        assert len(team) == 2 and launcher.get_num_threads() == 4
        for _ in range(3):
            torch.ones(1_000_000).sum()
            assert probes.query_threads("gettid") == team
    """)


@pytest.mark.skipif(not shutil.which("gcc"), reason="GCC is not installed")
def test_openmp_binding_keeps_the_count_of_an_export(tmp_path):
    tvmconv.export({"pool": tvmconv.MaxPool2d((1, 4, 4, 8), 2)}, target="host", out=tmp_path, cc="gcc")
    (tmp_path / "main.c").write_text(
        '#include <omp.h>\n#include <stdio.h>\n#include "kernels.h"\n'
        'int main(void) { printf("%d %d", omp_get_proc_bind(), kernels_get_num_threads()); }'
    )
    subprocess.run(["gcc", "-fopenmp", "main.c", "libkernels.a", "-lm", "-o", "main"], cwd=tmp_path, check=True)
    expected_count = min(len(os.sched_getaffinity(0)), probes.read_cpu_quota())
    for is_bound in False, True:
        output = subprocess.check_output([tmp_path / "main"], env={"OMP_PROC_BIND": str(is_bound)}, text=True)
        assert output == f"{is_bound:d} {expected_count}"

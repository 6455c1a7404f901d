import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.memory._host import cgroup_headrooms
from scrimp.memory._sizes import budget_bytes, format_size, parse_size


def available():
    return 1000


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (77, 77),
        ("77B", 77),
        ("512MiB", 512 * 2**20),
        ("1.5GiB", 3 * 2**29),
        ("2GB", 2 * 10**9),
        ("2g", 2**31),
        (" 800 mb ", 800 * 10**6),
        ("3k", 3072),
        ("50%", 500),
    ],
)
def test_sizes_as_people_write_them(size, count):
    assert parse_size(size, available) == count


@pytest.mark.parametrize(
    "size", ["512", "", "-1GiB", "0MiB", "1,5GiB", "2 Gb/s", "101%", 0, 1.5, True]
)
def test_ambiguous_sizes_are_refused(size):
    with pytest.raises(InputError):
        parse_size(size, available)


def test_no_budget_takes_80_percent():
    assert budget_bytes(None, available) == 800


@given(st.integers(1, 2**50))
def test_a_printed_size_is_never_too_small(count):
    assert count <= parse_size(format_size(count), available) < count + 2**20


def test_any_text_is_a_size_or_an_input_error():
    accepted = []

    @given(
        st.text("0123456789.%kmgib -e", max_size=8) | st.from_regex(r"[0-9.]{1,3} ?[kmg%]i?b?\Z")
    )
    def check(text):
        try:
            assert parse_size(text, available) > 0
            accepted.append(text)
        except InputError as error:
            assert "memory" in str(error)

    check()
    assert len(accepted) >= 5


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_cgroup_v2_counts_an_ancestors_limit_and_not_the_page_cache(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/task/memory.current": "10\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.current": "700\n",
        "sys/fs/cgroup/job/memory.stat": "anon 200\ninactive_file 500\n",
    }
    write_tree(tmp_path, files)
    assert list(cgroup_headrooms(tmp_path)) == [800]


def test_cgroup_v1_as_a_container_sees_it(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "300\n",
    }
    write_tree(tmp_path, files)
    assert list(cgroup_headrooms(tmp_path)) == [600]


@pytest.mark.parametrize(("most", "high"), [("1000", "max"), ("2000", "1000"), ("max", "1000")])
def test_a_container_has_its_lower_limit_less_what_it_cannot_reclaim(tmp_path, most, high):
    cache = "active_file 400\ninactive_file 300\nfile_mapped 50\n"  # mostly an offload file's
    files = {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": f"{most}\n",
        "sys/fs/cgroup/memory.high": f"{high}\n",
        "sys/fs/cgroup/memory.current": "900\n",
        "sys/fs/cgroup/memory.stat": f"anon 200\n{cache}",
    }
    write_tree(tmp_path, files)
    assert list(cgroup_headrooms(tmp_path)) == [750]

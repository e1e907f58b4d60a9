from diskreplay import ReplayBuffer


def test_push_and_pull(run, store, tmp_path):
    url = f"memory://me:hunter2@{tmp_path.name}/run"
    printed = run("push", store, url).out + run("pull", url, tmp_path / "back").out
    assert printed.count("memory://me:***@") == 2
    run("push", tmp_path / "back", tmp_path / "copy")
    with ReplayBuffer(tmp_path / "copy") as copy:
        assert copy[:].ids.tolist() == list(range(3, 30))
        copy.pop()
    assert "does not have" in run("push", store, tmp_path / "copy", status=1).err
    assert "local folder" in run("push", url, store, status=2).err
    assert "local folder" in run("merge", store, "s3://bucket/x", status=1).err
    assert "No diskreplay store" in run("pull", f"{url}-2", tmp_path / "none", status=2).err
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob("*/*"))

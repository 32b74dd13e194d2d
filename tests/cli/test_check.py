from tests.cli.installed import knobs_command, knobs_json


def test_clean(tmp_path):
    assert knobs_command("check", cwd=tmp_path, env={"TRITON_SERVER_VERSION": "2"}).stdout.startswith("No faults")


def test_every_kind_at_once_despite_a_broken_file(tmp_path):
    (tmp_path / "knobs.toml").write_text("[cache]\ndri = 'x'\nmax_size = 'big'\n")
    env = {
        "TRITON_DEBUG": "ture",
        "TRITON_CACHE_DIRR": "/x",
        "TRITON_HIP_GLOBAL_PREFETCH": "1",
        "TRITON_ENABLE_EXPERIMENTAL_CONSAN": "1",
        "TRITON_INTERPRET": "1",
        "KNOBS_RUNTIME_BACKEND": "cpu",
    }
    report = knobs_json("check", cwd=tmp_path, env=env, status=1)
    found = {(finding["kind"], finding["name"]) for finding in report["findings"]}
    assert found >= {
        ("invalid", "runtime.debug"),
        ("misspelt", "TRITON_CACHE_DIRR"),
        ("unsupported", "amd.global_prefetch"),
        ("conflict", "runtime.interpret"),
    }
    messages = " ".join(finding["message"] for finding in report["findings"])
    assert "knobs.toml:2:" in messages and "knobs.toml:3:" in messages and not report["ok"]


def test_a_near_miss_in_a_dotenv_file(tmp_path):
    (tmp_path / "a.env").write_text("DATABASE=x\nTRITON_DEBGU=1\ntriton_interpret=0\n")
    report = knobs_command("check", "--file", "a.env", cwd=tmp_path, status=1).stdout
    assert "a.env:2" in report and "Did you mean 'TRITON_DEBUG'?" in report and "1 fault " in report


def test_a_note_fails_only_when_strict(tmp_path):
    args = {"cwd": tmp_path, "env": {"TRITON_DEBUG": "0"}}
    assert "no effect while TRITON_DEBUG is set" in knobs_command("check", "--profile", "debug", **args).stdout
    knobs_command("check", "--profile", "debug", "--strict", status=1, **args)

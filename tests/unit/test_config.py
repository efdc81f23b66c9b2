import dataclasses

import pytest

import kps
from kps.config import Settings


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), (" 90s ", 90), ('"1.5m"', 90), ("250 ms", 0.25), ("", 300)]
)
def test_durations(monkeypatch, text, seconds):
    monkeypatch.setenv("KPS_START_TIMEOUT", text)
    assert Settings.load().start_timeout == seconds


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("KPS_PEER_TIMEOUT", "0"),
        ("KPS_PEER_TIMEOUT", "1,5"),
        ("KPS_STALL_TIMEOUT", "inf"),
        ("KPS_TRANSPORT", "infiniband"),
        ("KPS_DATA_PORT", "70000"),
        ("KPS_LOG_LEVEL", "loud"),
        ("KPS_ENCRYPT", "tls"),
        ("KPS_THREADS", "0"),
        ("KPS_THREADS", "1000"),
    ],
)
def test_bad_values_are_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(kps.ConfigError, match=f"{name} is '{text}', but must be"):
        Settings.load()


def test_keywords_win_over_variables(monkeypatch):
    monkeypatch.setenv("KPS_TRANSPORT", "TCP")
    assert Settings.load({"transport": None}).transport == "tcp"
    assert Settings.load({"transport": "auto"}).transport == "auto"


@pytest.mark.parametrize(
    ("variables", "transport"),
    [
        ({"DMLC_ENABLE_RDMA": "ibverbs"}, "rdma"),
        ({"DMLC_ENABLE_RDMA": '"1"\r'}, "rdma"),
        ({"DMLC_ENABLE_RDMA": "0"}, "auto"),
        ({"DMLC_ENABLE_RDMA": "zmq"}, "auto"),
        ({"DMLC_ENABLE_RDMA": "1", "KPS_TRANSPORT": "auto"}, "auto"),
        ({"DMLC_ENABLE_RDMA": "1", "DMLC_ROLE": ""}, "rdma"),
        ({"KPS_TRANSPORT": " RDMA"}, "rdma"),
    ],
)
def test_byteps_asks_for_rdma_in_its_own_words(monkeypatch, variables, transport):
    for name, value in ({"DMLC_ROLE": "worker"} | variables).items():
        monkeypatch.setenv(name, value)
    assert Settings.load().transport == transport


def test_unknown_transport_of_byteps_is_named(monkeypatch):
    monkeypatch.setenv("DMLC_ROLE", "server")
    monkeypatch.setenv("DMLC_ENABLE_RDMA", "ibverb")
    with pytest.raises(kps.ConfigError, match="DMLC_ENABLE_RDMA is 'ibverb', but must be"):
        Settings.load()


def test_misspelt_settings_get_a_suggestion(monkeypatch, capsys):
    with pytest.raises(kps.ConfigError, match="Did you mean peer_timeout"):
        kps.init(peer_timout=3)
    monkeypatch.setenv("KPS_PEER_TIMOUT", "3")
    monkeypatch.setenv("kps_encrypt", "1")
    Settings.load().configure_logging()
    said = capsys.readouterr().err
    assert "Did you mean KPS_PEER_TIMEOUT" in said and "Did you mean KPS_ENCRYPT" in said


def test_calls_before_init_say_so():
    with pytest.raises(kps.ConfigError, match=r"kps\.init\(\)"):
        kps.rank()


@pytest.mark.parametrize(
    ("text", "on"), [("1", True), ('"True"', True), ("on\r", True), ("0", False), ("No", False)]
)
def test_switches(monkeypatch, text, on):
    monkeypatch.setenv("KPS_ENCRYPT", text)
    assert Settings.load().encrypt is on


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Settings)])
def test_setting_is_read_from_its_variable_and_its_keyword(monkeypatch, tmp_path, name):
    (file := tmp_path / "secret").write_text("text")
    others = {"transport": "tcp", "log_level": "WARN", "encrypt": "1", "secret_file": str(file)}
    value = others.get(name, "7")
    default, by_keyword = Settings.load(), Settings.load({name: value})
    monkeypatch.setenv(f"KPS_{name.upper()}", value)
    assert getattr(Settings.load(), name) == getattr(by_keyword, name) != getattr(default, name)

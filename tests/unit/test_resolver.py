import json
import os
from pathlib import Path

import pytest
from harness.tasks import script

import kps
from kps.cluster.resolver import resolve

CASES = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data" / "launch_cases.jsonl").open()
]
PLAIN = '{"cluster": {"worker": ["a:1", "b:2"]}, "task": {"type": "worker", "index": 1}}'


def from_env(monkeypatch, **env):
    monkeypatch.setattr(os, "environ", env)
    return kps.ClusterResolver.from_env()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_launch_environments(monkeypatch, case):
    expected = case["expect"]
    if "error_mentions" in expected:
        with pytest.raises(kps.ConfigError) as caught:
            from_env(monkeypatch, **case["env"])
        assert [word for word in expected["error_mentions"] if word not in str(caught.value)] == []
    else:
        resolver = from_env(monkeypatch, **case["env"])
        assert {name: getattr(resolver, name) for name in expected} == expected


@pytest.mark.parametrize(
    "text",
    [
        f"'{PLAIN}'",
        f'"{PLAIN}"',
        json.dumps(PLAIN),
        PLAIN.replace('"', '\\"'),
        f"\ufeff  {PLAIN}\r\n",
        PLAIN.replace('"a:1"', '" grpc://a:1 "'),
        PLAIN.replace('["a:1", "b:2"]', '{"1": "b:2", "0": "a:1"}'),
        PLAIN.replace("1}}", "1.0}}").replace("cluster", "Cluster"),
    ],
)
def test_typed_forms(monkeypatch, text):
    resolver = from_env(monkeypatch, TF_CONFIG=text)
    assert (resolver.cluster_spec(), resolver.task_id) == ({"worker": ["a:1", "b:2"]}, 1)


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        (PLAIN.replace('"', ""), "single quotes around"),
        (PLAIN.replace('"', "\u201c"), "typographic"),
        (PLAIN[:-1], "character"),
        ("[1]", "JSON object"),
        ('{"worker": ["a:1"]}', 'no "cluster"'),
        (PLAIN.replace("1}}", "-1}}"), "-1"),
        (PLAIN.replace("1}}", "true}}"), "True"),
        (PLAIN.replace(', "index": 1', ""), "index"),
        (PLAIN.replace('["a:1", "b:2"]', '"a:1,b:2"'), '["host:port"'),
        (PLAIN.replace("a:1", "a:70000"), "65535"),
        (PLAIN.replace("a:1", "::1:22"), "IPv6"),
        (PLAIN.replace("a:1", "B:2"), "both worker 0 and worker 1"),
        (PLAIN.replace('"worker"', '"ps"'), "no worker"),
        (PLAIN.replace('"type": "worker"', '"type": "chief"'), "0 chief"),
        (PLAIN.replace('{"worker"', '{"worker": [], "worker"'), "twice"),
        (PLAIN.replace('["a:1", "b:2"]', '{"1": "b:2"}'), "need a ps task, or host names"),
        (PLAIN.replace('["a:1", "b:2"]', '{"0": "a:1"}'), "no address for worker 1"),
    ],
)
def test_malformed_tf_config_is_explained(monkeypatch, text, mention):
    with pytest.raises(kps.ConfigError) as caught:
        from_env(monkeypatch, TF_CONFIG=text)
    assert mention in str(caught.value)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[08-10],big1", "gpu08"),
        ("big1,gpu[1-2]", "big1"),
        ("r[1-2]-n[03,7-9].x", "r1-n03.x"),
        ("solo", "127.0.0.1"),
    ],
)
def test_slurm(monkeypatch, nodes, first):
    env = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_STEP_NODELIST": nodes}
    resolver = from_env(monkeypatch, KPS_SERVERS="1", **env)
    assert (resolver.task_type, resolver.task_id, resolver.workers[0].split(":")[0]) == (
        "ps",
        0,
        first,
    )
    assert from_env(monkeypatch, SLURM_STEP_ID="1", **env).workers != resolver.workers
    assert from_env(monkeypatch, TF_CONFIG=PLAIN, **env).workers == ["a:1", "b:2"]


def test_dynamic_worker_finds_its_elders_by_name(monkeypatch):
    text = PLAIN.replace('["a:1", "b:2"]', '{"1": "job-worker-1.ns.svc:2222"}')
    resolver = from_env(monkeypatch, TF_CONFIG=text.replace("cluster", "sparseCluster"))
    assert resolver.workers == [f"job-worker-{index}.ns.svc:2222" for index in (0, 1)]


def test_a_batch_script_with_no_srun_is_a_job_of_one(monkeypatch):
    assert resolve(from_env(monkeypatch, SLURM_PROCID="0", SLURM_NTASKS="4")).alone


BYTEPS = {
    "DMLC_ROLE": " Worker",
    "DMLC_NUM_WORKER": "2",
    "DMLC_NUM_SERVER": "'1'",
    "DMLC_WORKER_ID": "1",
    "DMLC_PS_ROOT_URI": "::1",
    "DMLC_PS_ROOT_PORT": "1234",
}


@pytest.mark.parametrize(
    ("env", "mention"),
    [
        (
            BYTEPS | {"DMLC_WORKER_ID": "2"},
            "DMLC_WORKER_ID is '2', but must be a whole number from 0 to 1",
        ),
        (BYTEPS | {"DMLC_ROLE": "ps"}, "worker, server or scheduler"),
        (BYTEPS | {"DMLC_PS_ROOT_URI": "a:1"}, "DMLC_PS_ROOT_URI"),
        (BYTEPS | {"BYTEPS_LOCAL_SIZE": "2"}, "BYTEPS_LOCAL_RANK"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}, "KPS_COORDINATOR"),
        (
            {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0", "KPS_SERVERS": "2"},
            "KPS_SERVERS",
        ),
        (
            {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "gpu[1"},
            "gpu[1",
        ),
    ],
)
def test_malformed_launcher_variables(monkeypatch, env, mention):
    assert from_env(monkeypatch, **BYTEPS).task_id == 1
    with pytest.raises(kps.ConfigError) as caught:
        from_env(monkeypatch, **env)
    assert mention in str(caught.value)


def test_tensorflow_resolvers(monkeypatch):
    import tensorflow as tf

    expected = resolve(from_env(monkeypatch, TF_CONFIG=PLAIN))
    spec = tf.train.ClusterSpec(kps.ClusterResolver.from_env().cluster_spec())
    resolvers = tf.distribute.cluster_resolver
    assert resolve(resolvers.TFConfigClusterResolver()) == expected
    assert resolve(resolvers.SimpleClusterResolver(spec, task_type="worker", task_id=1)) == expected


def test_resolving_imports_no_tensorflow_and_opens_no_socket(site):
    check = script("resolve_quietly")
    site.start(check, TF_CONFIG=PLAIN).succeeds()


TORCH = {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "torch", "MASTER_PORT": "29500"}
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "slurm[1-2]"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("env", "host", "rank", "size"),
    [
        (TORCH, "torch", 1, 3),
        (TORCH | {"MASTER_ADDR": " 'fd00::1' "}, "fd00::1", 1, 3),
        (TORCH | {"LOCAL_WORLD_SIZE": "3"}, "127.0.0.1", 1, 3),
        (SRUN | TORCH | {"TORCHELASTIC_RUN_ID": "none"}, "torch", 1, 3),
        (SRUN | TORCH, "slurm1", 0, 2),
        (SRUN | MPICH, "slurm1", 0, 2),
        (SRUN | MPICH | {"MPI_LOCALNRANKS": "4"}, "127.0.0.1", 3, 4),
        (MPICH | {"KPS_COORDINATOR": "given:7"}, "given", 3, 4),
        (TORCH | {"PET_MASTER_ADDR": "pod", "PET_NNODES": "2", "PET_NODE_RANK": "0"}, "pod", 0, 2),
        (
            {
                "JAX_COORDINATOR_ADDRESS": "pod:29500",
                "JAX_NUM_PROCESSES": "2",
                "JAX_PROCESS_ID": "1",
            },
            "pod",
            1,
            2,
        ),
    ],
)
def test_innermost_launcher_counts(monkeypatch, env, host, rank, size):
    cluster = resolve(from_env(monkeypatch, **env))
    assert (cluster.coordinator.address.host, cluster.me.index, len(cluster.tasks)) == (
        host,
        rank,
        size,
    )
    assert cluster.coordinator.address.port != 29500


@pytest.mark.parametrize(
    ("env", "mention"),
    [
        (MPICH, "KPS_COORDINATOR"),
        (TORCH | {"RANK": "3"}, "RANK is '3'"),
        (TORCH | {"MASTER_ADDR": "a:1"}, "a:1"),
    ],
)
def test_ranked_launchers_name_what_is_wrong(monkeypatch, env, mention):
    with pytest.raises(kps.ConfigError, match=mention):
        from_env(monkeypatch, **env)

"""The docs' commands for Kubernetes and Compose, as far as they go with nothing to run containers."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from benchmarks.command import free_port
from examples import PAGES, ROOT, blocks, run
from servers import eventually, running_server


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"it needs {', '.join(programs)}")


def commands_with(words):
    lines = (line for page in PAGES for _, code in blocks(page, "sh") for line in code.splitlines())
    return [line for line in lines if words in line]


@contextmanager
def running(program, folder, **flags):
    command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    with (
        (folder / f"{program}.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
def cluster(tmp_path):
    """A real API server on loopback, with no nodes. Gives a way to run commands against it."""
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (tmp_path / "tokens.csv").write_text("sesame,tester,1,system:masters\n")
    variables = {"KUBECONFIG": str(tmp_path / "config"), "KUBECACHEDIR": str(tmp_path / "cache")}
    setup = f"""
        openssl genrsa -out accounts.key 2048
        kubectl config set-cluster here --server=https://127.0.0.1:{port} --insecure-skip-tls-verify
        kubectl config set-credentials tester --token=sesame
        kubectl config set-context here --cluster=here --user=tester
        kubectl config use-context here
    """
    run("sh", setup, tmp_path, **variables)
    with ExitStack() as stack:
        stack.enter_context(
            running(
                "etcd",
                tmp_path,
                listen_client_urls=store,
                advertise_client_urls=store,
                listen_peer_urls=peers,
            )
        )
        stack.enter_context(
            running(
                "kube-apiserver",
                tmp_path,
                etcd_servers=store,
                bind_address="127.0.0.1",
                advertise_address="127.0.0.1",
                secure_port=port,
                endpoint_reconciler_type="none",
                cert_dir="certificates",
                token_auth_file="tokens.csv",
                service_account_issuer="dcn",
                service_account_key_file="accounts.key",
                service_account_signing_key_file="accounts.key",
                service_cluster_ip_range="10.0.0.0/24",
            )
        )

        def shell(code):
            return run("sh", code, ROOT, **variables)

        eventually(lambda: shell("kubectl get service kubernetes -o name || true"), pause=0.5)
        yield shell


@needs("kubectl", "kube-apiserver", "etcd", "openssl")
def test_an_api_server_takes_the_kubernetes_commands(cluster):
    cluster("kubectl label namespace default pod-security.kubernetes.io/warn=restricted")
    said = cluster("exec 2>&1\n" + "\n".join(commands_with("kubectl")))
    assert "Warning" not in said  # of an unknown or outdated field, or of a pod that is not confined
    listed = cluster("kubectl get secret,pvc,deployment,job,hpa,pdb -o json")
    made = {(it["kind"], it["metadata"]["name"]): it for it in json.loads(listed)["items"]}
    serving, training = (made[it]["spec"]["template"] for it in (("Deployment", "dcn"), ("Job", "first")))
    key = serving["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]
    assert made["Secret", key["name"]]["data"][key["key"]]
    volumes = serving["spec"]["volumes"] + training["spec"]["volumes"]
    claims = {it["persistentVolumeClaim"]["claimName"] for it in volumes if "persistentVolumeClaim" in it}
    assert claims == {name for kind, name in made if kind == "PersistentVolumeClaim"}
    assert made["HorizontalPodAutoscaler", "dcn"]["spec"]["scaleTargetRef"]["name"] == "dcn"
    assert (
        made["PodDisruptionBudget", "dcn"]["spec"]["selector"]["matchLabels"] == serving["metadata"]["labels"]
    )


@needs("docker-compose")
@pytest.mark.parametrize("line", commands_with("docker compose"))
def test_what_compose_would_start_serves_the_model(line, demo_model, tmp_path):
    """Compose resolves the command, and the service is run here with its volume's folder."""
    for name in ("docker-compose.yml", "Dockerfile", "deploy"):
        (tmp_path / name).symlink_to(ROOT / name)
    model = "ads" if "MODEL=ads" in line else "demo"
    shutil.copytree(demo_model, tmp_path / "models" / model)
    variables, flags = re.search(r"((?:\w+=\w+ )*)docker compose (.*?)up", line).groups()
    services = json.loads(run("sh", f"{variables}docker-compose {flags}config --format json", tmp_path))[
        "services"
    ]
    assert set(services) == ({"dcn", "prometheus", "grafana"} if "monitoring" in flags else {"dcn"})
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all((tmp_path / volume["source"]).is_dir() for volume in service["volumes"])
    (command, folder), (volume,) = services["dcn"]["command"], services["dcn"]["volumes"]
    assert command == "serve"
    assert f" AS {services['dcn']['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
    with running_server(folder.replace(volume["target"], volume["source"], 1)) as server:
        assert server.get("/model").json()["model"] == model

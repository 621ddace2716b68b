"""The blocks that no test runs, each by its page and some of its words, with why.

test_commands.py still parses their commands.
"""

_DIAGRAM = "a diagram"
_VLLM = "needs vLLM; tests/vllm runs these commands on smaller models"

UNRUN = {
    ("README.md", "operator ──"): _DIAGRAM,
    ("README.md", "make demo"): "tests/integration/test_demo.py runs the demo, and these tests are the other",
    ("README.md", "--engine vllm"): _VLLM,
    ("docs/architecture.md", "kubectl apply ─"): _DIAGRAM,
    ("docs/compatibility.md", "record"): "writes a release into the repository",
    ("docs/contributing.md", "make e2e"): "needs a cluster of the reader's, and a registry",
    ("docs/contributing.md", "make pack-vllm"): "needs the CUDA toolkit, and a GPU machine",
    ("docs/sglang.md", "--engine sglang"): "needs SGLang; tests/sglang runs these commands on smaller models",
    ("docs/install.md", "make image"): "the image needs Docker and a registry; helm is dry-run",
    ("docs/install.md", "certificate.sh"): "tests/e2e/test_release.py runs the script; kubectl is dry-run",
    ("docs/install.md", "pip wheel"): "tests/install makes these installs",
    ("docs/install.md", "docker compose up"): "needs Docker; tests/install/test_compose.py runs its services",
    ("docs/readiness.md", "keeper's stages"): _DIAGRAM,
    ("docs/takeover.md", "weightcache run"): _VLLM,
    ("docs/vllm.md", "weightcache run"): _VLLM,
    ("docs/vllm.md", "draft=DRAFT"): _VLLM,
}

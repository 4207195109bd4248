#!/usr/bin/env bash
# Runs a vLLM prefill, a vLLM decode and the proxy on this machine's CPU, until Ctrl-C. Usage: vllm-demo.sh [PORT]
# The first run installs vLLM under target/ and downloads a model of 270 MB.
set -euo pipefail
cd "$(dirname "$0")/.."
port=${1:-8000}
PATH=$(tests/connector/rig/install.sh)/bin:$PATH
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

serve() {
    # The rig's attention back end is called CUSTOM. vLLM's own need no such setting.
    tests/connector/rig/serve.sh "$2" --kv-transfer-config '{
        "kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm", "kv_role": "'"$3"'",
        "kv_connector_extra_config": {"row_backends": ["CUSTOM"]}}' >"target/vllm-$1.log" 2>&1 &
}
await() {
    until curl -sf -o /dev/null "http://127.0.0.1:$1"; do
        if (($(jobs -pr | wc -l) < 3)); then
            tail -n 20 target/vllm-{prefill,decode,proxy}.log >&2
            exit 1
        fi
        sleep 1
    done
}

serve prefill $((port + 100)) kv_producer
serve decode $((port + 200)) kv_consumer
python -m kvferry.proxy --port "$port" \
    --prefill "http://127.0.0.1:$((port + 100))" --decode "http://127.0.0.1:$((port + 200))" >target/vllm-proxy.log 2>&1 &
echo "starting; the logs are target/vllm-{prefill,decode,proxy}.log"
await $((port + 100))/health
await "$port/v1/models"
echo "ready: curl localhost:$port/v1/completions -d '{\"prompt\": \"The capital of France is\"}'"
wait -n

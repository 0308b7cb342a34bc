#!/usr/bin/env bash
# Installs a real backend or peer into .tools/, for the tests and the benchmark.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools/bin"

need_go() {
  command -v go >/dev/null || { echo "Building $1 needs Go: https://go.dev/dl/" >&2; exit 1; }
}

new_module() {
  rm -rf "${tools:?}/src/$1"
  mkdir -p "$tools/src/$1"
  cd "$tools/src/$1"
  go mod init "tools/$1"
}

jaeger() {
  need_go Jaeger
  new_module jaeger
  go get -tool github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0
  go build -o "$tools/bin/jaeger" github.com/jaegertracing/jaeger/cmd/jaeger
}

otelcol() {
  need_go "the Collector"
  local core=go.opentelemetry.io/collector release=v0.165.0
  local contrib=github.com/open-telemetry/opentelemetry-collector-contrib
  new_module otelcol
  go get -tool "$core/cmd/builder@$release"
  cat >builder.yml <<YAML
dist: {name: otelcol, output_path: ./dist}
receivers:
  - gomod: $core/receiver/otlpreceiver $release
processors:
  - gomod: $core/processor/memorylimiterprocessor $release
exporters:
  - gomod: $core/exporter/otlpexporter $release
  - gomod: $core/exporter/otlphttpexporter $release
  - gomod: $contrib/exporter/prometheusexporter $release
connectors:
  - gomod: $contrib/connector/spanmetricsconnector $release
extensions:
  - gomod: $contrib/extension/storage/filestorage $release
YAML
  go tool builder --config builder.yml
  mv dist/otelcol "$tools/bin/otelcol"
}

phoenix() {
  local home=$tools/phoenix
  uv venv --quiet --clear "$home"
  uv pip install --quiet --python "$home" arize-phoenix==20.26.1 'opentelemetry-sdk<1.46'
  # It binds gRPC to every interface, whatever its settings say.
  sed -i.orig 's/\[::\]:{self._port}/127.0.0.1:{self._port}/' \
    "$home"/lib/python*/site-packages/phoenix/server/grpc_server.py
  ln -s "$home/bin/phoenix" "$tools/bin/phoenix"
}

# From conda-forge if micromamba is at hand; otherwise put docker-compose on PATH yourself.
docker-compose() {
  command -v micromamba >/dev/null || return 0
  micromamba create --quiet --yes --prefix "$tools/compose" --channel conda-forge docker-compose=5.5.1
  ln -s "$(find "$tools/compose" -type f -name docker-compose | head -n 1)" "$tools/bin/docker-compose"
}

# Debian's packages; elsewhere, put the programs on PATH yourself.
debian() {
  local program=$1
  shift
  command -v "$program" >/dev/null && return
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq --no-install-recommends "$@"
}

for tool in "$@"; do
  case $tool in
    jaeger | otelcol | phoenix | docker-compose) [ -x "$tools/bin/$tool" ] || ("$tool") ;;
    prometheus) debian promtool prometheus ;;
    alertmanager) debian amtool prometheus-alertmanager ;;
    chromium) debian chromium chromium fonts-dejavu-core ;;
    nginx) debian nginx nginx ;;
    *) echo "Unknown tool: $tool" >&2; exit 2 ;;
  esac
done

#!/bin/sh
# The entry point of critest's pod. Prints the report on one line, and then what critest said.
set -eu

# A kubelet removes every sandbox that it did not make.
kubelet=$(pidof kubelet)
trap 'kill -CONT "$kubelet"' EXIT
kill -STOP "$kubelet"

# The report says which tests failed.
/critest.test --ginkgo.json-report=/report.json --ginkgo.silence-skips "$@" >/output 2>&1 || true
[ -s /report.json ] || { cat /output && exit 1; }
tr -d '\n' </report.json
echo
cat /output

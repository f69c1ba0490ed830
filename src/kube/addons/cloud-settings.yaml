# Both are there even when empty, so that a restore takes away a credential that is no longer given.
apiVersion: v1
kind: ConfigMap
metadata: { name: cairn-cloud, namespace: kube-system }
data: $publicFiles
---
apiVersion: v1
kind: Secret
metadata: { name: cairn-cloud, namespace: kube-system }
data: $secretFiles

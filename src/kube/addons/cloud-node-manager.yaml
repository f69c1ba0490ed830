# Azure's. It reads its own instance's metadata, so it runs on every node, and never gets the credential.
# It has no right to `nodes/status`, since the addresses are all that it would write there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:cloud-node-manager" }
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch] }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: cloud-node-manager, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:cloud-node-manager" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cairn:cloud-node-manager" }
subjects: [{ kind: ServiceAccount, name: cloud-node-manager, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: cloud-node-manager, namespace: kube-system }
spec:
  selector: { matchLabels: { k8s-app: cloud-node-manager } }
  template:
    metadata: { labels: { k8s-app: cloud-node-manager } }
    spec:
      serviceAccountName: cloud-node-manager
      tolerations: [{ operator: Exists }]
      hostNetwork: true # Only there can a pod reach the metadata service.
      dnsPolicy: Default
      priorityClassName: system-node-critical
      containers:
        - name: cloud-node-manager
          image: $nodeManagerImage
          command: [cloud-node-manager]
          args:
            - --node-name=$(NODE_NAME)
            - --wait-routes=false
            - --bind-address=127.0.0.1
            - --node-status-update-frequency=24h
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: KUBERNETES_SERVICE_HOST, value: "127.0.0.1" }
            - { name: KUBERNETES_SERVICE_PORT, value: $apiPort }
          resources: { requests: { cpu: 50m, memory: 100Mi } }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }

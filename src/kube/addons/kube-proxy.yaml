# The image has no programs: they come from the host's /usr, and so stay under dm-verity.
# No taint holds this pod or CoreDNS back, so both run before a cloud has initialised the node.
apiVersion: v1
kind: ServiceAccount
metadata: { name: kube-proxy, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:kube-proxy" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier" }
subjects: [{ kind: ServiceAccount, name: kube-proxy, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: kube-proxy, namespace: kube-system }
spec:
  selector: { matchLabels: { k8s-app: kube-proxy } }
  template:
    metadata: { labels: { k8s-app: kube-proxy } }
    spec:
      serviceAccountName: kube-proxy
      tolerations: [{ operator: Exists }]
      hostNetwork: true
      priorityClassName: system-node-critical
      containers:
        - name: kube-proxy
          image: cairn.invalid/base:1
          imagePullPolicy: Never
          command:
            - kube-proxy
            - --proxy-mode=nftables
            - --hostname-override=$(NODE_NAME)
            - $podRangeFlag
            - --nodeport-addresses=0.0.0.0/0 # The firewall decides which of them the underlay reaches.
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            # The API's service address works only once kube-proxy does.
            - { name: KUBERNETES_SERVICE_HOST, value: "127.0.0.1" }
            - { name: KUBERNETES_SERVICE_PORT, value: $apiPort }
          resources: { requests: { cpu: 50m } }
          securityContext: { privileged: true }
          volumeMounts: [{ name: usr, mountPath: /usr, readOnly: true }]
      volumes: [{ name: usr, hostPath: { path: /usr, type: Directory } }]

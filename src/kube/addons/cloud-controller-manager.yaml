# Labels Nodes, and makes load balancers. It may neither read a Secret nor make a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:cloud-controller-manager" }
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch, delete] }
  - { apiGroups: [""], resources: [nodes/status, services/status], verbs: [update, patch] }
  - { apiGroups: [""], resources: [services], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create, update, patch] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create, update, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: "cairn:cloud-controller-manager", namespace: kube-system }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [cloud-controller-manager], verbs: [get, update] }
  - { apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create] }
  # GCP's keeps an ID for its load balancers there.
  - { apiGroups: [""], resources: [configmaps], resourceNames: [ingress-uid], verbs: [update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: "cairn:cloud-controller-manager", namespace: kube-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: "cairn:cloud-controller-manager" }
subjects: [{ kind: ServiceAccount, name: cloud-controller-manager, namespace: kube-system }]
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: cloud-controller-manager, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:cloud-controller-manager" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cairn:cloud-controller-manager" }
subjects: [{ kind: ServiceAccount, name: cloud-controller-manager, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: cloud-controller-manager, namespace: kube-system }
spec:
  selector: { matchLabels: { k8s-app: cloud-controller-manager } }
  template:
    metadata: { labels: { k8s-app: cloud-controller-manager } }
    spec:
      serviceAccountName: cloud-controller-manager
      tolerations: [{ operator: Exists }]
      hostNetwork: true # Only there can a pod reach the metadata service.
      dnsPolicy: Default
      # A kubelet cannot give itself this label, so no worker can draw the credential to itself.
      nodeSelector: { node-role.kubernetes.io/control-plane: "" }
      priorityClassName: system-cluster-critical
      containers:
        - name: cloud-controller-manager
          image: $managerImage
          command: $managerCommand
          args:
            - $providerFlag
            - $managerFlags
            - --allocate-node-cidrs=false # Cairn allots pod ranges, and the mesh routes them.
            - --configure-cloud-routes=false
            - --use-service-account-credentials=false # It would need the right to make a token for any account.
            - --leader-elect=true
            - --bind-address=127.0.0.1
            - --node-status-update-frequency=24h # Each update tries to replace the mesh address, and is refused.
          env:
            - $environment
            - { name: KUBERNETES_SERVICE_HOST, value: "127.0.0.1" }
            - { name: KUBERNETES_SERVICE_PORT, value: $apiPort }
          resources: { requests: { cpu: 50m, memory: 100Mi } }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: cloud, mountPath: /etc/cloud, readOnly: true }]
      volumes:
        - name: cloud
          projected: { sources: [{ configMap: { name: cairn-cloud } }, { secret: { name: cairn-cloud } }] }

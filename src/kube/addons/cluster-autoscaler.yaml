# Sizes the cloud's node groups. It may neither read a Secret nor make a token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: "cairn:cluster-autoscaler" }
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [""], resources: [pods/eviction], verbs: [create] }
  - { apiGroups: [""], resources: [pods/status], verbs: [update] }
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers, services]
    verbs: &read [get, list, watch]
  - { apiGroups: [apps], resources: [daemonsets, replicasets, statefulsets], verbs: *read }
  - { apiGroups: [batch], resources: [cronjobs, jobs], verbs: *read }
  - { apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *read }
  - { apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceslices], verbs: *read }
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: *read
  - { apiGroups: [""], resources: [events], verbs: [create, update, patch] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create, update, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: "cairn:cluster-autoscaler", namespace: kube-system }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [cluster-autoscaler], verbs: [get, update] }
  - { apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: [cluster-autoscaler-status], verbs: [update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: "cairn:cluster-autoscaler", namespace: kube-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: "cairn:cluster-autoscaler" }
subjects: [{ kind: ServiceAccount, name: cluster-autoscaler, namespace: kube-system }]
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: cluster-autoscaler, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:cluster-autoscaler" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cairn:cluster-autoscaler" }
subjects: [{ kind: ServiceAccount, name: cluster-autoscaler, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: cluster-autoscaler, namespace: kube-system }
spec:
  selector: { matchLabels: { k8s-app: cluster-autoscaler } }
  template:
    metadata: { labels: { k8s-app: cluster-autoscaler } }
    spec:
      serviceAccountName: cluster-autoscaler
      tolerations: [{ operator: Exists }]
      hostNetwork: true # Only there can a pod reach the metadata service.
      dnsPolicy: Default
      # A kubelet cannot give itself this label, so no worker can draw the credential to itself.
      nodeSelector: { node-role.kubernetes.io/control-plane: "" }
      priorityClassName: system-cluster-critical
      containers:
        - name: cluster-autoscaler
          image: $autoscalerImage
          command: [/cluster-autoscaler]
          args: [$providerFlag, --leader-elect=true, "--address=127.0.0.1:8085", $autoscalerFlags]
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

# How the controller manager and the autoscaler each run, with the cloud's credential. Their ClusterRoles are apart.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: $role, namespace: kube-system }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [$name], verbs: [get, update] }
  - { apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: [$configMap], verbs: [update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: $role, namespace: kube-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: $role }
subjects: [{ kind: ServiceAccount, name: $name, namespace: kube-system }]
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: $name, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: $role }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: $role }
subjects: [{ kind: ServiceAccount, name: $name, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: $name, namespace: kube-system }
spec:
  selector: { matchLabels: { k8s-app: $name } }
  template:
    metadata: { labels: { k8s-app: $name } }
    spec:
      serviceAccountName: $name
      tolerations: [{ operator: Exists }]
      hostNetwork: true # Only there can a pod reach the metadata service.
      dnsPolicy: Default
      # A kubelet cannot give itself this label, so no worker can draw the credential to itself.
      nodeSelector: { node-role.kubernetes.io/control-plane: "" }
      priorityClassName: system-cluster-critical
      containers:
        - name: $name
          image: $image
          command: $command
          args: $flags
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

# For `kubectl logs` and `exec`. kubeadm binds the API server's certificate in the phase that serves bootstrap tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: "cairn:kubelet-client" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kubelet-api-admin" }
subjects: [{ kind: User, name: kube-apiserver-kubelet-client }]
